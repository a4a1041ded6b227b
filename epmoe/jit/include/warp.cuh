// Collectives of one whole warp.
#pragma once
#include "ptx.cuh"

DEVICE int lane_id() { return threadIdx.x % 32; }
// The same, but what follows from it is computed where it is used. Hoisted out of a loop over
// tiles, such values would outnumber a producer warp's registers.
DEVICE u32 lane_id_unhoisted() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE u32 lanemask_lt() { return (1u << lane_id()) - 1; }

// Lane 0's value. After a shuffle ptxas knows that it is warp-uniform, and can keep it and what
// follows from it in uniform registers.
DEVICE u32 warp_uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// Valid in the first LANES lanes.
template <int LANES = 32, class T> DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const T before = __shfl_up_sync(ALL_LANES, value, distance);
    if (T(lane_id()) >= distance) value += before;
  }
  return value;
}

// Those of `lanes` that hold this lane's value, which is below LIMIT. It gives what
// __match_any_sync does, with a ballot for each bit: several times faster where values differ.
template <int LIMIT, class T> DEVICE u32 match_any_by_ballot(u32 lanes, T value) {
#pragma unroll
  for (T bit = 1; bit < LIMIT; bit *= 2) {
    const u32 set = __ballot_sync(ALL_LANES, value & bit);
    lanes &= value & bit ? set : ~set;
  }
  return lanes;
}

// Clears the lowest set bit and returns its position.
DEVICE int pop_lowest_bit(u32& mask) {
  const int position = __ffs(mask) - 1;
  mask &= mask - 1;
  return position;
}
