// Combine's sending half. With PUSH, each row goes to its owner's (token, k) slot. Otherwise a
// token's rows are summed into this rank's own window, from where the owner pulls them.
#include "rows.cuh"
#include "step.cuh"

using Values = Segment<VALUE_VECTORS>;

// The rows of y that belong to one arrived token, across the lanes.
struct Pairs {
  u32 slot;
  int row;
  float weight;

  DEVICE void load(const Link& link, const Arrivals& arrivals, u32 item) {
    row = -1;
    if (item >= arrivals.count * Values::PER_ROW) return;
    slot = arrivals.slot(item / Values::PER_ROW);
    if (lane_id() >= PAIRS) return;
    const u32 pair = slot * PAIRS + lane_id();
    row = (EXPERT_LAYOUT ? link.pair_rows : link.region<int>(link.rank, POSITIONS_OFFSET))[pair];
    if (EXPERT_LAYOUT && !PUSH) weight = link.region<float>(link.rank, WEIGHTS_OFFSET)[pair];
  }
};

DEVICE void return_segment(const Link& link, const uint4* y, const Pairs& pairs, int segment) {
  u32 served = __ballot_sync(ALL_LANES, pairs.row >= 0);
  if (!served) return;
  uint4* own = link.region<uint4>(link.rank, RETURNS_OFFSET) + u64(pairs.slot) * VALUE_VECTORS;
  if (EXPERT_LAYOUT && !PUSH) {
    Sum sum;
    sum.add<true>(served, y + i64(pairs.row) * VALUE_VECTORS, pairs.weight, segment);
    sum.store(own, segment);
    return;
  }
  uint4* owners = link.region<uint4>(pairs.slot / MAX_TOKENS, RETURNS_OFFSET) +
                  u64(pairs.slot % MAX_TOKENS) * PAIRS * VALUE_VECTORS;
  while (served) {
    const int k = take_lowest(served);
    Values values;
    values.load(y + u64(__shfl_sync(ALL_LANES, pairs.row, k)) * VALUE_VECTORS, segment);
    values.store(PUSH ? owners + k * VALUE_VECTORS : own, segment);
  }
}

// Without `move_rows` the caller has written them into the window, and only the signal is left.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    combine_send(const __grid_constant__ Link link, const uint4* y, int move_rows) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Step step = current_step(link);
  if (move_rows) {
    const Arrivals arrivals(link, link.state->tokens_of);
    const u32 stride = gridDim.x * WARPS;
    u32 item = first_item(gridDim.x);
    Pairs next;
    next.load(link, arrivals, item);
    for (; item < arrivals.count * Values::PER_ROW && !step.failed; item += stride) {
      const Pairs pairs = next;
      next.load(link, arrivals, item + stride);
      return_segment(link, y, pairs, item % Values::PER_ROW);
    }
  }
  signal_all(link, step, COMBINE + EXPERT_LAYOUT, 0);
}
