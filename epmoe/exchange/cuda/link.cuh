// What every exchange kernel is given: the windows, and this rank's private memory.
#pragma once
#include "values.cuh"

constexpr int WARPS = THREADS / 32;

// One counter hands out an item every 1.5 ns, too few for a whole GPU. So each serves a part of
// the blocks, and has a cache line to itself.
struct ItemCounters {
  static constexpr u32 MOST = 8;
  u32 next[MOST][32];

  static DEVICE u32 used(u32 blocks) { return blocks >= 64 ? MOST : 1; }
  DEVICE void reset() {
    if (threadIdx.x < MOST) next[threadIdx.x][0] = 0;
  }
};

struct State {
  u64 failure;  // the first notice that ended this exchange, or 0
  u64 bad_id_found;
  i64 bad_id, bad_token, bad_k;
  int tokens_of[MAX_RANKS];  // each source's T in the latest dispatch
  u32 claims;
  // The next step, shifted left, and whether the last one was a dispatch. Each block has a copy,
  // so a block that advances its own cannot disturb one that has not started yet.
  alignas(128) u64 progress[MAX_SIGNALS];
  ItemCounters sending, receiving;
  u64 waited_ns[16];  // for each rank, with PROFILE; padded to a cache line
};
static_assert(sizeof(State) == 8 * STATE_WORDS);

// Where one of this rank's tokens went.
struct Route {
  static constexpr u32 ACTIVE = 1u << 31;
  u32 pairs;  // a bit for each pair that is served
  u32 ranks;  // a bit for each rank that serves one, and ACTIVE
};

// What combine must know of this rank's own dispatch.
struct Sent {
  Route routes[MAX_TOKENS];
  float weights[MAX_TOKENS][PAIRS];
};

struct Placement {
  int experts_on[WORLD];
  struct {
    int count;
    int homes[WORLD];  // local index * MAX_RANKS + rank
  } replicas[EXPERTS];
};

struct Link {
  u8* windows[MAX_RANKS];
  State* state;
  u64* failure_on_host;
  Sent* sent;
  int* pair_rows;  // [source, token, k]: the pair's row in expand_x, or -1
  const Placement* placement;
  u64* expert_load;
  u64 timeout_ns;
  int rank, local_experts, most_shares, unused;

  template <class T> DEVICE T* region(int owner, u64 offset) const {
    return reinterpret_cast<T*>(windows[owner] + offset);
  }
};

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE u32 lower_lanes() { return (1u << lane_id()) - 1; }

// The sum of `value` over the lanes up to this one, for the first LANES lanes.
template <int LANES = 32> DEVICE int sum_of_lanes_so_far(int value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

// Removes the lowest bit of a mask and returns its position.
DEVICE int take_lowest(u32& mask) {
  const int position = __ffs(mask) - 1;
  mask &= mask - 1;
  return position;
}
