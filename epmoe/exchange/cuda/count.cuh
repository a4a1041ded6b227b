// Dispatch's count phase, a chunk of its own beside those that send rows. It tells each rank how
// many pairs each of its experts gets from this source, and sorts those pairs by expert.
#pragma once
#include "pairs.cuh"

namespace exchange {

constexpr int SLOTS = WORLD * MAX_LOCAL_EXPERTS;  // one for each (rank, local expert)
constexpr int COUNTING_WARPS = 8192 / SLOTS < WARPS ? 8192 / SLOTS : WARPS;  // 32 KiB at most
constexpr int TOKENS_PER_WARP = 32 / PAIRS;

// Calls `visit(destination, token, k)` on this warp's run of tokens, in order, a lane to a pair.
template <class Visit>
DEVICE void for_each_pair(const CommContext& comm, const DispatchInput& in, Visit visit) {
  constexpr int AHEAD = MAX_TOKENS > 2 * COUNTING_WARPS * TOKENS_PER_WARP ? 4 : 2;
  if (warp_id() >= COUNTING_WARPS) return;
  const int per_warp = (in.tokens + COUNTING_WARPS - 1) / COUNTING_WARPS;
  const int end = min(in.tokens, (warp_id() + 1) * per_warp);
  const int offset = lane_id() / PAIRS, k = lane_id() % PAIRS;
  const u32 token_lanes = ALL_LANES >> (32 - PAIRS) << offset * PAIRS;
  for (int first = warp_id() * per_warp; first < end; first += AHEAD * TOKENS_PER_WARP) {
    Choice choices[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int token = first + i * TOKENS_PER_WARP + offset;
      if (offset < TOKENS_PER_WARP && token < end) choices[i].load(in, token, k);
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      if (first + i * TOKENS_PER_WARP >= end) break;
      const int token = first + i * TOKENS_PER_WARP + offset;
      visit(locate(comm, choices[i], token, k, token_lanes), token, k);
    }
  }
}

struct Counter {
  int seen[COUNTING_WARPS][SLOTS];

  // Touches no window, so it may run before the slots are released.
  DEVICE void tally(const CommContext& comm, const DispatchInput& in) {
    for (int i = threadIdx.x; i < COUNTING_WARPS * SLOTS; i += THREADS) (&seen[0][0])[i] = 0;
    __syncthreads();
    for_each_pair(comm, in, [&](const Destination& to, int, int) {
      if (to.rank >= 0) atomicAdd(&seen[warp_id()][to.rank * MAX_LOCAL_EXPERTS + to.local], 1);
    });
    __syncthreads();
  }

  // By one warp. Leaves in `seen` where each counting warp's pairs for an expert start.
  DEVICE void put_counts(const CommContext& comm, int rank, bool failed) {
    int pairs = 0;
#pragma unroll 4
    for (int base = 0; base < MAX_LOCAL_EXPERTS; base += 32) {
      const int expert = base + lane_id(), slot = rank * MAX_LOCAL_EXPERTS + expert;
      int earlier[COUNTING_WARPS], total = 0;
#pragma unroll
      for (int warp = 0; warp < COUNTING_WARPS; ++warp) {
        earlier[warp] = total;
        total += expert < MAX_LOCAL_EXPERTS ? seen[warp][slot] : 0;
      }
      const int end = pairs + warp_inclusive_sum(total), start = end - total;
      pairs = __shfl_sync(ALL_LANES, end, 31);
      if (expert >= MAX_LOCAL_EXPERTS) continue;
#pragma unroll
      for (int warp = 0; warp < COUNTING_WARPS; ++warp) seen[warp][slot] = start + earlier[warp];
      if (failed) continue;
      comm.region<int>(rank, COUNTS_OFFSET)[comm.rank * MAX_LOCAL_EXPERTS + expert] = total;
      comm.region<int>(rank, STARTS_OFFSET)[comm.rank * MAX_LOCAL_EXPERTS + expert] = start;
    }
  }

  DEVICE void put(const CommContext& comm, const DispatchInput& in, bool failed) {
    if (warp_id() < WORLD) put_counts(comm, warp_id(), failed);
    __syncthreads();
    for_each_pair(comm, in, [&](const Destination& to, int token, int k) {
      const int slot = to.rank < 0 ? -1 : to.rank * MAX_LOCAL_EXPERTS + to.local;
      const u32 alike = match_any_by_ballot<SLOTS>(__ballot_sync(ALL_LANES, slot >= 0), slot);
      const int place = slot < 0 ? 0 : seen[warp_id()][slot] + __popc(alike & lanemask_lt());
      __syncwarp();
      if (slot >= 0 && !failed) {
        if (alike >> lane_id() == 1) seen[warp_id()][slot] = place + 1;
        int* positions = comm.region<int>(to.rank, POSITIONS_OFFSET);
        positions[(comm.rank * MAX_TOKENS + token) * PAIRS + k] = place;
        int* sorted = comm.region<int>(to.rank, SORTED_OFFSET);
        sorted[comm.rank * MAX_TOKENS * PAIRS + place] = token * PAIRS + k;
      }
      __syncwarp();
    });
  }
};

}  // namespace exchange
