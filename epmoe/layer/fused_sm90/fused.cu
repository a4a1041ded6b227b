// The middle of a round in one launch: dispatch's wait, both GEMMs, and combine's put.
//
// Rows are read from the window where they arrived. Each result goes to its (token, k) slot in the
// window of the token's owner, and the combine that follows only signals, waits and sums.
//
// Its constants are those of experts/sm90/constants.cuh and of the exchange's port. cta.cuh has its
// warp roles and barriers.
#include "experts/sm90/cta.cuh"
#include "gather.cuh"

static_assert(GATHERED && CLUSTER == 1 && ExpertPort::THREADS == CTA_THREADS);

// A world of one has no signal to wait for, and its whole round is one epoch. If it gives `router`,
// only the gather warps wait for dispatch, and the weights are loading meanwhile.
extern "C" __global__ void __launch_bounds__(CTA_THREADS, 1)
    fused_experts(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params p,
                  const __grid_constant__ CommContext comm, const RouterIds router) {
  constexpr bool ALONE = ExpertPort::SOURCES == 1;
  const bool counts_ids = ALONE && router.ids;
  u32 first_index = counts_ids ? claim_tile_index(p) : NO_TILE;
  const u32 id = counts_ids ? router.of_this_thread() : 0;
  if (threadIdx.x == CTA_THREADS - 1 && !counts_ids) prefetch_first_weights(p);
  SharedStorage& s = prepare_cta(maps);
  const Inbox inbox = {{comm}, s.runs};
  if (counts_ids) {
    const u32 lowest = __reduce_min_sync(ALL_LANES, id);
    if (lane_id() == 0) prefetch_first_weights(p, lowest);
    router.count(s, id);
  } else {
    if (ALONE) pdl_wait();
    // A CTA whose wait fails claims no tile, so no other CTA waits for it.
    if (ALONE || inbox.port.wait_for_dispatch(reinterpret_cast<int*>(s.staging)))
      first_index = claim_tile_index(p);
    inbox.cache_runs();
  }
  run_cta(s, maps, p, inbox, first_index, [&](u32 gather_warp, PipelineState& pipe) {
    if (ALONE) pdl_wait(), pdl_launch_dependents();
    return gather(s, p, inbox, gather_warp, pipe);
  });
}
