// The middle of a round in one launch: dispatch's wait, both GEMMs, and combine's put.
//
// Rows are read from the window where they arrived. Each result goes to its (token, k) slot in the
// window of the token's owner, and the combine that follows only signals, waits and sums. For a
// reduced combine the results stay on this rank.
//
// Its constants are those of experts/sm90/constants.cuh and of the exchange's port. cta.cuh has its
// warp roles and barriers.
#define SPIN_LIMIT JIT_SPIN_LIMIT  // every warp may be held up by a wait for rows
#include "experts/sm90/cta.cuh"
#include "gather.cuh"
#include "inbox.cuh"

static_assert(GATHERED && CLUSTER == 1 && ExpertPort::THREADS == CTA_THREADS);

// By one lane, before the counts come. If each expert gets one M block, the first tiles are known.
DEVICE void prefetch_likely_weights(const TensorMaps& maps, const Params& p) {
  if (!has_head_start(p)) return prefetch_first_weights(p);
  const u32 expert = blockIdx.x / Gemm1::N_BLOCKS;
  for (u32 k_block = 0; k_block < HEAD_START && expert < p.experts; ++k_block)
    prefetch_gate_up(maps.gate_up, expert, blockIdx.x % Gemm1::N_BLOCKS, k_block);
}

extern "C" __global__ void __launch_bounds__(CTA_THREADS, 1)
    fused_experts(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params p,
                  const __grid_constant__ CommContext comm, int beside_waves) {
  if (threadIdx.x == CTA_THREADS - 1) prefetch_likely_weights(maps, p);
  SharedStorage& s = prepare_cta(maps);
  static_assert(sizeof(ExpertPort::Progress) <= sizeof s.inbox);
  auto& progress = *reinterpret_cast<ExpertPort::Progress*>(s.inbox);
  const Inbox inbox = {{comm, progress, reinterpret_cast<Value*>(p.out)}, s.runs};
  // A CTA whose wait fails claims no tile, so no other CTA waits for it.
  const bool arrived = inbox.port.wait_for_dispatch(beside_waves);
  const u32 first_index = arrived ? claim_tile_index(p) : NO_TILE;
  inbox.cache_runs();
  const auto rows = [&](u32 warp) { gather(s, maps, p, inbox, warp); };
  run_cta(s, maps, p, inbox, first_index, rows, [](u32) {});
  inbox.port.leave();
}
