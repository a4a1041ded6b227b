// Dispatch's cumsum and receive phases. It may start while the sending kernel still runs: that
// kernel's own signals are among those it waits for.
#include "rows.cuh"
#include "step.cuh"

struct DispatchOutput {
  uint4* expand_x;
  float* scales;
  int* assist_info;
  int* expert_token_nums;
  int* recv_count;
  i64 capacity;  // rows
};

using Payload = Segment<PAYLOAD_VECTORS>;

// By one warp: the first row of each (local expert, source).
DEVICE void cumsum(const Link& link, const DispatchOutput& out, int (*first_row)[MOST_LOCAL]) {
  const int* counts = link.region<int>(link.rank, COUNTS_OFFSET);
  int rows = 0;
#pragma unroll 2
  for (int chunk = 0; chunk < MOST_LOCAL; chunk += 32) {
    const int expert = chunk + lane_id();
    const bool held = expert < link.local_experts;
    int from[WORLD], total = 0;
#pragma unroll
    for (int source = 0; source < WORLD; ++source)
      total += from[source] = held ? counts[source * MOST_LOCAL + expert] : 0;
    int end = total;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, end, distance);
      if (lane_id() >= distance) end += before;
    }
    if (held) {
      int row = rows + end - total;
#pragma unroll
      for (int source = 0; source < WORLD; ++source) {
        first_row[source][expert] = row;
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

  DEVICE void load(const Link& link, const Arrivals& arrivals, u32 item) {
    expert = -1;
    if (item >= arrivals.count * Payload::PER_ROW) return;
    slot = arrivals.slot(item / Payload::PER_ROW);
    if (lane_id() >= PAIRS) return;
    expert = link.region<int>(link.rank, IDS_OFFSET)[slot * PAIRS + lane_id()];
    position = link.region<int>(link.rank, POSITIONS_OFFSET)[slot * PAIRS + lane_id()];
  }
};

DEVICE void expand(const Link& link, const DispatchOutput& out, const int* tokens_of) {
  __shared__ int first_row[WORLD][MOST_LOCAL];
  const Arrivals arrivals(link, tokens_of);
  const u32 stride = gridDim.x * WARPS;
  u32 item = first_item(gridDim.x);
  Pairs next;
  next.load(link, arrivals, item);
  if (warp_id() == WARPS - 1) cumsum(link, out, first_row);
  __syncthreads();

  for (; item < arrivals.count * Payload::PER_ROW; item += stride) {
    const Pairs pairs = next;
    const int segment = item % Payload::PER_ROW, source = pairs.slot / MAX_TOKENS;
    u32 served = __ballot_sync(ALL_LANES, pairs.expert >= 0);
    Payload payload;
    const uint4* rows = link.region<uint4>(link.rank, ROWS_OFFSET);
    if (served) payload.load(rows + u64(pairs.slot) * PAYLOAD_VECTORS, segment);
    next.load(link, arrivals, item + stride);

    const int row = pairs.expert < 0 ? -1 : first_row[source][pairs.expert] + pairs.position;
    if (segment == 0 && lane_id() < PAIRS) {
      link.pair_rows[pairs.slot * PAIRS + lane_id()] = row;
      if (row >= 0) {
        int* info = out.assist_info + 3ll * row;
        info[0] = source, info[1] = pairs.slot % MAX_TOKENS, info[2] = lane_id();
      }
    }
    const float* scales = link.region<float>(link.rank, SCALES_OFFSET) + u64(pairs.slot) * SCALES;
    while (served) {
      const u64 target = __shfl_sync(ALL_LANES, row, take_lowest(served));
      payload.store(out.expand_x + target * PAYLOAD_VECTORS, segment);
      for (int i = segment * 32 + lane_id(); i < SCALES; i += Payload::PER_ROW * 32)
        out.scales[target * SCALES + i] = scales[i];
    }
  }
}

// The rank layout shows the window itself, so the rows past each source's T need masking.
DEVICE void mask_unused_rows(const Link& link, const int* tokens_of) {
#pragma unroll
  for (int source = 0; source < WORLD; ++source) {
    u32 pair = (source * MAX_TOKENS + tokens_of[source]) * PAIRS + blockIdx.x * THREADS + threadIdx.x;
    for (; pair < (source + 1) * MAX_TOKENS * PAIRS; pair += gridDim.x * THREADS) {
      link.region<int>(link.rank, IDS_OFFSET)[pair] = -1;
      link.region<float>(link.rank, WEIGHTS_OFFSET)[pair] = 0.f;
    }
  }
}

DEVICE void poison_results(const Link& link, const DispatchOutput& out) {
  if (EXPERT_LAYOUT) {
    poison(out.expand_x, out.capacity * PAYLOAD_VECTORS);
    poison(out.scales, out.capacity * SCALES);
    poison(out.assist_info, out.capacity * 3);
    for (int i = threadIdx.x; i < link.local_experts; i += THREADS) out.expert_token_nums[i] = 0;
    *out.recv_count = 0;
  } else {
    constexpr u64 ROWS = WORLD * MAX_TOKENS;
    poison(link.region<uint4>(link.rank, ROWS_OFFSET), ROWS * PAYLOAD_VECTORS);
    poison(link.region<float>(link.rank, SCALES_OFFSET), ROWS * SCALES);
    poison(link.region<int>(link.rank, IDS_OFFSET), ROWS * PAIRS);
    poison(link.region<float>(link.rank, WEIGHTS_OFFSET), ROWS * PAIRS);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    dispatch_receive(const __grid_constant__ Link link, const __grid_constant__ DispatchOutput out) {
  __shared__ int tokens_of[WORLD];
  let_next_kernel_start();
  const Step step = current_step(link);
  if (!wait_for_all(link, step, DISPATCH + EXPERT_LAYOUT, tokens_of[threadIdx.x % WORLD])) {
    wait_for_previous_kernel();
    poison_results(link, out);
    return;
  }
  advance(link, step, true);
  if (blockIdx.x == 0 && threadIdx.x < WORLD)
    link.state->tokens_of[threadIdx.x] = tokens_of[threadIdx.x];
  if (EXPERT_LAYOUT) {
    expand(link, out, tokens_of);
  } else {
    mask_unused_rows(link, tokens_of);
  }
}
