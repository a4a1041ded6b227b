// Dispatch's count phase, a share of its own beside those that send rows. It tells each rank how
// many pairs each of its experts gets from this source, and sorts those pairs by expert.
#pragma once
#include "pairs.cuh"

constexpr int SLOTS = WORLD * MOST_LOCAL;  // one for each (rank, local expert)
constexpr int COUNTING_WARPS = 8192 / SLOTS < WARPS ? 8192 / SLOTS : WARPS;  // 32 KiB at most
constexpr int TOKENS_PER_WARP = 32 / PAIRS;

// Calls `visit(destination, token, k)` on this warp's run of tokens, in order, a lane to a pair.
template <class Visit>
DEVICE void for_each_pair(const Link& link, const DispatchInput& in, Visit visit) {
  constexpr int AHEAD = MAX_TOKENS > 2 * COUNTING_WARPS * TOKENS_PER_WARP ? 4 : 2;
  if (warp_id() >= COUNTING_WARPS) return;
  const int share = (in.tokens + COUNTING_WARPS - 1) / COUNTING_WARPS;
  const int end = min(in.tokens, (warp_id() + 1) * share);
  const int offset = lane_id() / PAIRS, k = lane_id() % PAIRS;
  const u32 token_lanes = ALL_LANES >> (32 - PAIRS) << offset * PAIRS;
  for (int first = warp_id() * share; first < end; first += AHEAD * TOKENS_PER_WARP) {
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
      visit(locate(link, choices[i], token, k, token_lanes), token, k);
    }
  }
}

// What `__match_any_sync` gives for a lane with a slot, several times faster where slots differ.
DEVICE u32 lanes_with_slot(int slot) {
  u32 lanes = __ballot_sync(ALL_LANES, slot >= 0);
#pragma unroll
  for (int bit = 1; bit < SLOTS; bit *= 2) {
    const u32 set = __ballot_sync(ALL_LANES, slot & bit);
    lanes &= slot & bit ? set : ~set;
  }
  return lanes;
}

struct Counter {
  int seen[COUNTING_WARPS][SLOTS];

  // Touches no window, so it may run before the slots are released.
  DEVICE void tally(const Link& link, const DispatchInput& in) {
    for (int i = threadIdx.x; i < COUNTING_WARPS * SLOTS; i += THREADS) (&seen[0][0])[i] = 0;
    __syncthreads();
    for_each_pair(link, in, [&](const Destination& to, int, int) {
      if (to.rank >= 0) atomicAdd(&seen[warp_id()][to.rank * MOST_LOCAL + to.local], 1);
    });
    __syncthreads();
  }

  // By one warp. Leaves in `seen` where each counting warp's pairs for an expert start.
  DEVICE void put_counts(const Link& link, int rank, bool failed) {
    int pairs = 0;
#pragma unroll 4
    for (int chunk = 0; chunk < MOST_LOCAL; chunk += 32) {
      const int expert = chunk + lane_id(), slot = rank * MOST_LOCAL + expert;
      int earlier[COUNTING_WARPS], total = 0;
#pragma unroll
      for (int warp = 0; warp < COUNTING_WARPS; ++warp) {
        earlier[warp] = total;
        total += expert < MOST_LOCAL ? seen[warp][slot] : 0;
      }
      const int end = pairs + sum_of_lanes_so_far(total), start = end - total;
      pairs = __shfl_sync(ALL_LANES, end, 31);
      if (expert >= MOST_LOCAL) continue;
#pragma unroll
      for (int warp = 0; warp < COUNTING_WARPS; ++warp) seen[warp][slot] = start + earlier[warp];
      if (failed) continue;
      link.region<int>(rank, COUNTS_OFFSET)[link.rank * MOST_LOCAL + expert] = total;
      link.region<int>(rank, STARTS_OFFSET)[link.rank * MOST_LOCAL + expert] = start;
    }
  }

  DEVICE void put(const Link& link, const DispatchInput& in, bool failed) {
    if (warp_id() < WORLD) put_counts(link, warp_id(), failed);
    __syncthreads();
    for_each_pair(link, in, [&](const Destination& to, int token, int k) {
      const int slot = to.rank < 0 ? -1 : to.rank * MOST_LOCAL + to.local;
      const u32 alike = lanes_with_slot(slot);
      const int place = slot < 0 ? 0 : seen[warp_id()][slot] + __popc(alike & lower_lanes());
      __syncwarp();
      if (slot >= 0 && !failed) {
        if (alike >> lane_id() == 1) seen[warp_id()][slot] = place + 1;
        int* positions = link.region<int>(to.rank, POSITIONS_OFFSET);
        positions[(link.rank * MAX_TOKENS + token) * PAIRS + k] = place;
        int* sorted = link.region<int>(to.rank, SORTED_OFFSET);
        sorted[link.rank * MAX_TOKENS * PAIRS + place] = token * PAIRS + k;
      }
      __syncwarp();
    });
  }
};
