// Combine in a world of one: sums each token's rows, with the bits of the exchange's combine. It
// also counts the experts' load and notes a bad id.
#include "sum_port.cuh"

using namespace exchange;

extern "C" __global__ void __launch_bounds__(THREADS)
    local_combine(const __grid_constant__ LocalPairs pairs,
                  const __grid_constant__ LocalCombine call) {
  // The experts' kernel has waited for the routing, so this may come before pdl_wait().
  const SumItem item(pairs, call, u64(blockIdx.x) * WARPS + warp_id());
  pdl_wait();
  pdl_launch_dependents();
  item.sum(call);
}
