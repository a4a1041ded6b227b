// Combine: return the rows, signal, wait, then sum each token's rows in a fixed order.
//
// With PUSH, each row goes to its owner's (token, k) slot. Otherwise each rank leaves one weighted
// row for a token in its own window, from where the owner pulls it.
#include "rows.cuh"
#include "signal.cuh"
#include "stamp.cuh"
#include "unused_rows.cuh"

constexpr bool EXPERT_LAYOUT = JIT_EXPERT_LAYOUT;  // otherwise the rank layout
constexpr int SEND_UNROLL = JIT_SEND_UNROLL;       // 16-byte loads of one row for each lane
constexpr int RECEIVE_UNROLL = JIT_RECEIVE_UNROLL;
constexpr int CTAS_PER_SM = JIT_CTAS_PER_SM;

using namespace exchange;

constexpr bool PUSH = EXPERT_LAYOUT && !REDUCED;

using Returned = Segment<VALUE_VECTORS, SEND_UNROLL>;
using Summed = Segment<VALUE_VECTORS, RECEIVE_UNROLL>;

// Rows in flight for one sum. Their vectors take 16 or 32 of a thread's 72 registers.
constexpr int SEND_BATCH = 4 / SEND_UNROLL, RECEIVE_BATCH = 8 / RECEIVE_UNROLL;

struct CombineCall {
  const uint4* y;  // null where the experts have put their rows themselves
  uint4* out;
  const float* weights;  // where given, these replace the dispatch's
  const uint4* shared;
  const float* shared_gates;  // where given, a shared row is scaled and rounded before it is added
  const u32* router;          // see stamp.cuh
  int tokens, shared_experts;
  u32 stamp;
  int y_by_pair;    // y is [source, token, k], as a fused layer leaves it for a reduced combine
  int ids_written;  // see unused_rows.cuh
};

// The rows of y that belong to one arrived token, across the lanes.
struct Pairs {
  u32 slot;
  int row;
  float weight;

  DEVICE void load(const CommContext& comm, const Arrivals& arrivals, const Items& items,
                   bool by_pair) {
    row = -1;
    if (!items.left()) return;
    slot = arrivals.slot(items.current / Returned::PER_ROW);
    if (lane_id() >= PAIRS) return;
    const u32 pair = slot * PAIRS + lane_id();
    const int* rows = !EXPERT_LAYOUT ? comm.region<int>(comm.rank, POSITIONS_OFFSET)
                      : by_pair      ? comm.region<int>(comm.rank, IDS_OFFSET)
                                     : comm.pair_rows;
    row = rows[pair];  // with `by_pair`, only its sign counts
    if (EXPERT_LAYOUT && !PUSH) weight = comm.region<float>(comm.rank, WEIGHTS_OFFSET)[pair];
  }
};

DEVICE void return_segment(const CommContext& comm, const uint4* y, const Pairs& pairs,
                           bool by_pair, int segment) {
  u32 served = __ballot_sync(ALL_LANES, pairs.row >= 0);
  if (!served) return;
  const auto own = [&] {
    return comm.region<uint4>(comm.rank, RETURNS_OFFSET) + u64(pairs.slot) * VALUE_VECTORS;
  };
  const auto row_of = [&](int k) {
    const u32 row = by_pair ? pairs.slot * PAIRS + k : __shfl_sync(ALL_LANES, pairs.row, k);
    return y + u64(row) * VALUE_VECTORS;
  };
  if (EXPERT_LAYOUT && !PUSH) {
    Sum<SEND_UNROLL> sum;
    sum.add_rows<true, SEND_BATCH>(served, row_of, pairs.weight, segment);
    sum.store(own(), segment);
    return;
  }
  uint4* owners = comm.region<uint4>(pairs.slot / MAX_TOKENS, RETURNS_OFFSET) +
                  u64(pairs.slot % MAX_TOKENS) * PAIRS * VALUE_VECTORS;
  while (served) {
    const int k = pop_lowest_bit(served);
    Returned values;
    values.load(row_of(k), segment);
    values.store(PUSH ? owners + k * VALUE_VECTORS : own(), segment);
  }
}

DEVICE void send_chunk(const CommContext& comm, const CombineCall& call, const Epoch& epoch,
                       u32 chunk, u32 stamp) {
  const uint4* y = call.y;
  const bool by_pair = EXPERT_LAYOUT && REDUCED && call.y_by_pair;
  u32 chunks = 1;
  // Rows that the caller wrote into the window need only the signal.
  if (EXPERT_LAYOUT ? y != nullptr : y != comm.region<uint4>(comm.rank, RETURNS_OFFSET)) {
    const Arrivals arrivals(comm, comm.state->tokens_of);
    chunks = chunks_for(arrivals.count * Returned::PER_ROW, gridDim.x);
    if (chunk >= chunks) return;
    Items items(arrivals.count * Returned::PER_ROW, chunk, chunks);
    Pairs next;
    next.load(comm, arrivals, items, by_pair);
    while (items.left() && !epoch.failed) {
      const Pairs pairs = next;
      const u32 item = items.take(comm.state->sending);
      next.load(comm, arrivals, items, by_pair);
      return_segment(comm, y, pairs, by_pair, item % Returned::PER_ROW);
    }
  }
  if (chunk < chunks) signal_all(comm, epoch, COMBINE + EXPERT_LAYOUT, chunk, chunks, stamp);
}

// One of this rank's own tokens.
struct Token {
  Route route;
  float weight;  // of the pair in this lane

  DEVICE void load(const CommContext& comm, const CombineCall& call, const Items& items) {
    if (!items.left()) return;
    const int token = items.current / Summed::PER_ROW;
    route = comm.sent->routes[token];
    if (!PUSH || lane_id() >= PAIRS) return;
    weight = call.weights && lane_id() < TOP_K ? call.weights[token * TOP_K + lane_id()]
                                               : comm.sent->weights[token][lane_id()];
  }
};

DEVICE void sum_segment(const CommContext& comm, const CombineCall& call, const Token& record,
                        u32 token, int segment) {
  Sum<RECEIVE_UNROLL> sum;
  if (PUSH) {
    const uint4* rows = comm.region<uint4>(comm.rank, RETURNS_OFFSET);
    const auto row_of = [&](int k) { return rows + u64(token * PAIRS + k) * VALUE_VECTORS; };
    sum.add_rows<true, RECEIVE_BATCH>(record.route.pairs, row_of, record.weight, segment);
  } else {
    // Lanes take the ranks in the order of the sum: routed ranks, then shared ones.
    const u32 ranks = record.route.ranks;
    const u32 lanes = (ranks | ranks << WORLD) >> SHARED_RANKS & (1u << WORLD) - 1;
    const u64 slot = comm.rank * MAX_TOKENS + token;
    const auto row_of = [&](u32 lane) {
      const int rank = SHARED_RANKS ? (lane + SHARED_RANKS) % WORLD : lane;
      return comm.region<uint4>(rank, RETURNS_OFFSET) + slot * VALUE_VECTORS;
    };
    sum.add_rows<false, RECEIVE_BATCH>(lanes, row_of, 1.f, segment);
  }
  if (record.route.ranks & Route::ACTIVE) {
    const float* gates = EXPERT_LAYOUT ? call.shared_gates : nullptr;
    sum.add_shared(call.shared, gates, call.shared_experts, call.tokens, token, segment);
  }
  sum.store(call.out + u64(token) * VALUE_VECTORS, segment);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    combine(const __grid_constant__ CommContext comm, int halves,
            const __grid_constant__ CombineCall call) {
  __shared__ int stamps[WORLD];  // a combine's signal has them where a dispatch's has T

  // Ahead of pdl_wait(), which hides the load: no kernel of a round writes the router.
  const u32 own_stamp = with_router(call.stamp, call.router);
  u32 chunk = halves & SENDING ? claim_chunk(comm) : gridDim.x;
  pdl_wait();
  const Epoch epoch = current_epoch(comm);
  for (; chunk < gridDim.x; chunk = claim_chunk(comm))
    send_chunk(comm, call, epoch, chunk, own_stamp);
  pdl_launch_dependents();
  if (!(halves & RECEIVING)) return;

  if (!EXPERT_LAYOUT && blockIdx.x == gridDim.x - 1 && warp_id() == WARPS - 1)
    note_masked_rows(comm, epoch, call.ids_written);
  Items items(call.tokens * Summed::PER_ROW, blockIdx.x, gridDim.x);
  Token next;
  next.load(comm, call, items);
  const auto fail = [&] { poison(call.out, u64(call.tokens) * VALUE_VECTORS, epoch.failed); };
  if (!wait_for_all(comm, epoch, COMBINE + EXPERT_LAYOUT, stamps, nullptr, own_stamp))
    return fail();
  advance(comm, epoch, false);
  while (items.left()) {
    const Token record = next;
    const u32 item = items.take(comm.state->receiving);
    next.load(comm, call, items);
    sum_segment(comm, call, record, item / Summed::PER_ROW, item % Summed::PER_ROW);
  }
  if (!all_in_step(comm, stamps)) return fail();  // last, so that the sums do not wait for it
  // In the expert layout only these kernels write the rows, and they stop at a failure.
  if (!EXPERT_LAYOUT && !peers_stayed(comm)) fail();
}
