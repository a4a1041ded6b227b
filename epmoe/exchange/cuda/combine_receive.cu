// Combine's receiving half: waits, then sums each token's rows in a fixed order. With PUSH they
// lie in this rank's window, one for each pair. Otherwise each rank holds one, already weighted.
#include "rows.cuh"
#include "step.cuh"

using Values = Segment<VALUE_VECTORS>;

struct CombineOutput {
  uint4* out;
  const float* weights;  // where given, these replace the dispatch's
  const uint4* shared;
  int tokens, shared_experts;
};

struct Token {
  Route route;
  float weight;  // of the pair in this lane

  DEVICE void load(const Link& link, const CombineOutput& call, int token) {
    if (token >= call.tokens) return;
    route = link.sent->routes[token];
    if (!PUSH || lane_id() >= PAIRS) return;
    weight = call.weights && lane_id() < TOP_K ? call.weights[token * TOP_K + lane_id()]
                                               : link.sent->weights[token][lane_id()];
  }
};

DEVICE void sum_segment(const Link& link, const CombineOutput& call, const Token& record,
                        u64 token, int segment) {
  Sum sum;
  if (PUSH) {
    const uint4* rows = link.region<uint4>(link.rank, RETURNS_OFFSET);
    const uint4* row = rows + (token * PAIRS + lane_id()) * VALUE_VECTORS;
    sum.add<true>(record.route.pairs, row, record.weight, segment);
  } else {
    // Lanes take the ranks in the order of the sum: routed ranks, then shared ones.
    const u32 ranks = record.route.ranks;
    const u32 lanes = (ranks | ranks << WORLD) >> SHARED_RANKS & (1u << WORLD) - 1;
    const uint4* rows = link.region<uint4>((lane_id() + SHARED_RANKS) % WORLD, RETURNS_OFFSET);
    sum.add<false>(lanes, rows + (link.rank * MAX_TOKENS + token) * VALUE_VECTORS, 1.f, segment);
  }
#pragma unroll 1
  for (int s = 0; s < call.shared_experts && record.route.ranks & Route::ACTIVE; ++s) {
    Values values;
    values.load(call.shared + (u64(s) * call.tokens + token) * VALUE_VECTORS, segment);
    sum.add<false>(values, 1.f);
  }
  sum.store(call.out + token * VALUE_VECTORS, segment);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    combine_receive(const __grid_constant__ Link link, const __grid_constant__ CombineOutput call) {
  let_next_kernel_start();
  const Step step = current_step(link);
  const u32 stride = gridDim.x * WARPS;
  u32 item = first_item(gridDim.x);
  Token next;
  // Safe before the wait: the sending kernel lets this one start only after all before it ended.
  next.load(link, call, item / Values::PER_ROW);
  int unused;
  if (!wait_for_all(link, step, COMBINE + EXPERT_LAYOUT, unused)) {
    wait_for_previous_kernel();
    poison(call.out, u64(call.tokens) * VALUE_VECTORS);
    return;
  }
  advance(link, step, false);
  for (; item < call.tokens * Values::PER_ROW; item += stride) {
    const Token record = next;
    next.load(link, call, (item + stride) / Values::PER_ROW);
    sum_segment(link, call, record, item / Values::PER_ROW, item % Values::PER_ROW);
  }
}
