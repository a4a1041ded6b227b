// Dispatch's cumsum and receive phases.
#pragma once
#include "rows.cuh"

namespace exchange {

struct DispatchOutput {
  uint4* expand_x;
  int* assist_info;
  int* expert_token_nums;
  int* recv_count;
  float* scales;
  i64 capacity;  // rows
  int slots;     // the length of expert_token_nums
};

using Payload = Segment<PAYLOAD_VECTORS, RECEIVE_UNROLL>;
using FirstRows = int[WORLD][MAX_LOCAL_EXPERTS];

// By one warp: for each (local expert, source), what turns a pair's position into its row.
DEVICE void cumsum(const CommContext& comm, const DispatchOutput& out, FirstRows& first_row) {
  const int* counts = comm.region<int>(comm.rank, COUNTS_OFFSET);
  const int* starts = comm.region<int>(comm.rank, STARTS_OFFSET);
  int rows = 0;
#pragma unroll 2
  for (int base = 0; base < MAX_LOCAL_EXPERTS; base += 32) {
    const int expert = base + lane_id();
    const bool held = expert < out.slots;
    int from[WORLD], start[WORLD], total = 0;
#pragma unroll
    for (int source = 0; source < WORLD; ++source) {
      total += from[source] = held ? counts[source * MAX_LOCAL_EXPERTS + expert] : 0;
      start[source] = held ? starts[source * MAX_LOCAL_EXPERTS + expert] : 0;
    }
    const int end = warp_inclusive_sum(total);
    if (held) {
      int row = rows + end - total;
#pragma unroll
      for (int source = 0; source < WORLD; ++source) {
        first_row[source][expert] = row - start[source];
        row += from[source];
      }
      if (blockIdx.x == 0) out.expert_token_nums[expert] = total;
    }
    rows += __shfl_sync(ALL_LANES, end, 31);
  }
  if (blockIdx.x == 0 && lane_id() == 0) *out.recv_count = rows;
}

// The pairs of one arrived token, across the lanes.
struct Pairs {
  u32 slot;
  int expert, position;

  DEVICE void load(const CommContext& comm, const Arrivals& arrivals, const Items& items) {
    expert = -1;
    if (!items.left()) return;
    slot = arrivals.slot(items.current / Payload::PER_ROW);
    if (lane_id() >= PAIRS) return;
    expert = comm.region<int>(comm.rank, IDS_OFFSET)[slot * PAIRS + lane_id()];
    position = comm.region<int>(comm.rank, POSITIONS_OFFSET)[slot * PAIRS + lane_id()];
  }
};

// `own_rows`, where given, stands in for this rank's part of the window.
DEVICE void expand(const CommContext& comm, const DispatchOutput& out, const uint4* own_rows,
                   const int* tokens_of, FirstRows& first_row) {
  const Arrivals arrivals(comm, tokens_of);
  Items items(arrivals.count * Payload::PER_ROW, blockIdx.x, gridDim.x);
  Pairs next;
  next.load(comm, arrivals, items);
  if (warp_id() == WARPS - 1) cumsum(comm, out, first_row);
  __syncthreads();

  while (items.left()) {
    const u32 item = items.take(comm.state->receiving);
    const Pairs pairs = next;
    const int segment = item % Payload::PER_ROW, source = pairs.slot / MAX_TOKENS;
    u32 served = __ballot_sync(ALL_LANES, pairs.expert >= 0);
    Payload payload;
    const uint4* from =
        own_rows && source == comm.rank
            ? own_rows + u64(pairs.slot % MAX_TOKENS) * PAYLOAD_VECTORS
            : comm.region<uint4>(comm.rank, ROWS_OFFSET) + u64(pairs.slot) * PAYLOAD_VECTORS;
    if (served) payload.load(from, segment);
    next.load(comm, arrivals, items);

    const int row = pairs.expert < 0 ? -1 : first_row[source][pairs.expert] + pairs.position;
    if (segment == 0 && lane_id() < PAIRS) {
      comm.pair_rows[pairs.slot * PAIRS + lane_id()] = row;
      if (row >= 0) {
        int* info = out.assist_info + 3ll * row;
        info[0] = source, info[1] = pairs.slot % MAX_TOKENS, info[2] = lane_id();
      }
    }
    const float* scales = comm.region<float>(comm.rank, SCALES_OFFSET) + u64(pairs.slot) * SCALES;
    while (served) {
      const u64 target = __shfl_sync(ALL_LANES, row, pop_lowest_bit(served));
      payload.store(out.expand_x + target * PAYLOAD_VECTORS, segment);
      for (int i = segment * 32 + lane_id(); i < SCALES; i += Payload::PER_ROW * 32)
        out.scales[target * SCALES + i] = scales[i];
    }
  }
}

DEVICE void poison_results(const CommContext& comm, const DispatchOutput& out, bool failed_before) {
  if (EXPERT_LAYOUT) {
    poison(out.expand_x, out.capacity * PAYLOAD_VECTORS, failed_before);
    poison(out.scales, out.capacity * SCALES, failed_before);
    poison(out.assist_info, out.capacity * 3, failed_before);
    for (int i = threadIdx.x; i < out.slots; i += THREADS) out.expert_token_nums[i] = 0;
    *out.recv_count = 0;
  } else {
    constexpr u64 ROWS = WORLD * MAX_TOKENS;
    poison(comm.region<uint4>(comm.rank, ROWS_OFFSET), ROWS * PAYLOAD_VECTORS, failed_before);
    poison(comm.region<float>(comm.rank, SCALES_OFFSET), ROWS * SCALES, failed_before);
    poison(comm.region<int>(comm.rank, IDS_OFFSET), ROWS * PAIRS, failed_before);
    poison(comm.region<float>(comm.rank, WEIGHTS_OFFSET), ROWS * PAIRS, failed_before);
  }
}

}  // namespace exchange
