// The experts on rows that lie packed, expert after expert. constants.cuh declares its constants,
// and cta.cuh its warp roles and barriers.
#include "experts/sm90/cta.cuh"

extern "C" __global__ void __launch_bounds__(CTA_THREADS, 1)
    expert_ffn(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params p) {
  SharedStorage& s = prepare_cta(maps);
  if constexpr (CLUSTER > 1) cluster_sync_relaxed();
  pdl_wait();
  pdl_launch_dependents();
  const auto counts = [&](u32 expert) -> int {
    return p.counts ? p.counts[expert] : p.capacity / p.experts;
  };
  const auto rows = [&](u32) { load_all_rows(s, maps, p); };
  run_cta(s, maps, p, counts, claim_tile_index(p), rows, [](u32) {});
}
