// Dispatch's count phase, in chunks of its own beside those that send rows. It tells each rank how
// many pairs each of its experts gets from this source, and sorts those pairs by expert.
//
// Each chunk sorts one part of the tokens. It tallies all the others too, which is much quicker
// than sorting them, and so waits for no other chunk.
#pragma once
#include "pairs.cuh"

namespace exchange {

constexpr int SLOTS = WORLD * MAX_LOCAL_EXPERTS;  // one for each (rank, local expert)
constexpr int COUNTING_WARPS = 8192 / SLOTS < WARPS ? 8192 / SLOTS : WARPS;  // 32 KiB at most
constexpr int TOKENS_PER_WARP = 32 / PAIRS;

constexpr bool IN_PARTS = MAX_TOKENS * PAIRS > 2048 && SLOTS <= 1024;  // else a single chunk counts

// One SM sorts about 500 pairs in a microsecond.
DEVICE u32 parts_for(u32 tokens, u32 ctas) {
  return IN_PARTS ? max(1u, min(min(ceil_div(tokens * PAIRS, 2048), ctas / 4), 16u)) : 1;
}

DEVICE int slot_of(const Destination& to) { return to.rank * MAX_LOCAL_EXPERTS + to.local; }

struct TokenRange {
  int begin, end;

  // The `index`-th of so many nearly equal parts.
  DEVICE TokenRange part(u32 index, u32 parts) const {
    const int size = ceil_div(end - begin, parts), first = min(end, begin + int(index) * size);
    return {first, min(end, first + size)};
  }
};

// Calls `visit(destination, token, k)` on this warp's run of tokens, in order, a lane to a pair.
template <class Visit>
DEVICE void for_each_pair(const CommContext& comm, const DispatchInput& in, TokenRange tokens,
                          Visit visit) {
  constexpr int AHEAD = MAX_TOKENS > 2 * COUNTING_WARPS * TOKENS_PER_WARP ? 4 : 2;
  if (warp_id() >= COUNTING_WARPS) return;
  const TokenRange run = tokens.part(warp_id(), COUNTING_WARPS);
  const int end = run.end;
  const int offset = lane_id() / PAIRS, k = lane_id() % PAIRS;
  const u32 token_lanes = ALL_LANES >> (32 - PAIRS) << offset * PAIRS;
  for (int first = run.begin; first < end; first += AHEAD * TOKENS_PER_WARP) {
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
      visit(locate(comm, in, choices[i], token, k, token_lanes), token, k);
    }
  }
}

struct Counter {
  int seen[COUNTING_WARPS][SLOTS];
  int outside[2][IN_PARTS ? SLOTS : 1];  // in the tokens before the part, and in those after it

  // Touches no window, so it may run before the slots are released.
  DEVICE void tally(const CommContext& comm, const DispatchInput& in, TokenRange part) {
    int* words = reinterpret_cast<int*>(this);
    for (u32 i = threadIdx.x; i < sizeof *this / 4; i += THREADS) words[i] = 0;
    __syncthreads();
    for_each_pair(comm, in, part, [&](const Destination& to, int, int) {
      if (to.rank >= 0) atomicAdd(&seen[warp_id()][slot_of(to)], 1);
    });
    if (IN_PARTS && part.end - part.begin < in.tokens) {
      for_each_pair(comm, in, {0, in.tokens}, [&](const Destination& to, int token, int) {
        const bool after = token >= part.end;
        if (to.rank >= 0 && (after || token < part.begin))
          atomicAdd(&outside[after][slot_of(to)], 1);
      });
    }
    __syncthreads();
  }

  // By one warp. Leaves in `seen` where each counting warp's pairs for an expert start.
  DEVICE void put_counts(const CommContext& comm, int rank, bool puts) {
    int pairs = 0;
#pragma unroll 4
    for (int base = 0; base < MAX_LOCAL_EXPERTS; base += 32) {
      const int expert = base + lane_id(), slot = rank * MAX_LOCAL_EXPERTS + expert;
      const bool has_others = IN_PARTS && expert < MAX_LOCAL_EXPERTS;
      int earlier[COUNTING_WARPS], total = has_others ? outside[0][slot] : 0;
#pragma unroll
      for (int warp = 0; warp < COUNTING_WARPS; ++warp) {
        earlier[warp] = total;
        total += expert < MAX_LOCAL_EXPERTS ? seen[warp][slot] : 0;
      }
      total += has_others ? outside[1][slot] : 0;
      const int end = pairs + warp_inclusive_sum(total), start = end - total;
      pairs = __shfl_sync(ALL_LANES, end, 31);
      if (expert >= MAX_LOCAL_EXPERTS) continue;
#pragma unroll
      for (int warp = 0; warp < COUNTING_WARPS; ++warp) seen[warp][slot] = start + earlier[warp];
      if (!puts) continue;
      comm.region<int>(rank, COUNTS_OFFSET)[comm.rank * MAX_LOCAL_EXPERTS + expert] = total;
      comm.region<int>(rank, STARTS_OFFSET)[comm.rank * MAX_LOCAL_EXPERTS + expert] = start;
    }
  }

  DEVICE void put(const CommContext& comm, const DispatchInput& in, TokenRange part, bool failed) {
    if (warp_id() < WORLD) put_counts(comm, warp_id(), !failed && part.begin == 0);
    __syncthreads();
    for_each_pair(comm, in, part, [&](const Destination& to, int token, int k) {
      const int slot = to.rank < 0 ? -1 : slot_of(to);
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
