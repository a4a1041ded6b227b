// The experts on rows that lie packed, expert after expert.
#include "block.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    expert_ffn(const __grid_constant__ Maps maps, const __grid_constant__ Arguments a) {
  Shared& s = prepare_block(maps);
  if constexpr (CLUSTER > 1) meet_cluster();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const auto counts = [&](u32 expert) -> int {
    return a.counts ? a.counts[expert] : a.capacity / a.experts;
  };
  run_block(s, maps, a, counts, take_ticket(a), [](u32, Ring&) { return 0u; });
}
