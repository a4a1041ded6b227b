// Combine in a world of one: sums each token's rows, with the bits of the exchange's combine. It
// also counts the experts' load and notes a bad id. A warp takes 512 bytes of one token.
#include "sum_port.cuh"

using namespace exchange;

extern "C" __global__ void __launch_bounds__(THREADS)
    local_combine(const __grid_constant__ LocalPairs pairs,
                  const __grid_constant__ LocalCombine call) {
  constexpr u32 SEGMENTS = Sum<1>::Part::PER_ROW;
  const u64 item = u64(blockIdx.x) * WARPS + warp_id();
  const u32 token = item / SEGMENTS, segment = item % SEGMENTS, pair = token * TOP_K + lane_id();

  // The experts' kernel has waited for the routing, so this may come before pdl_wait().
  const bool holds_pair = token < call.tokens && lane_id() < TOP_K;
  const LocalPairs::Choice choice = pairs.load(holds_pair ? pair : ~0u);
  const u32 weight_bits = holds_pair ? load_float_bits(call.weights, call.weight_type, pair) : 0;
  const i64 id = pairs.id(choice);
  const bool on = choice.on, served = pairs.local_expert(choice) >= 0;
  const u32 row = served && call.pair_rows ? call.pair_rows[pair] : pair;
  const u32 lanes = __ballot_sync(ALL_LANES, served);
  const bool token_is_on = __any_sync(ALL_LANES, on);
  const float weight = float_of_bits(weight_bits, call.weight_type);
  pdl_wait();
  pdl_launch_dependents();
  if (token >= call.tokens) return;

  Sum<1> sum;
  const auto row_of = [&](int k) {
    return call.y + u64(__shfl_sync(ALL_LANES, row, k)) * VALUE_VECTORS;
  };
  sum.add_rows<true, 8>(lanes, row_of, weight, segment);
  call.finish(sum, token_is_on, token, segment);
  if (segment == 0) call.account(id, on, served, token);
}
