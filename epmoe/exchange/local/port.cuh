// All that other kernels may know of a world of one: which of its experts serves each pair.
#pragma once
#include "ptx.cuh"

// The caller's routing. A pair's number is token * top_k + k.
struct LocalPairs {
  const void* ids;
  const u8* active;     // null if every pair is
  const int* local_of;  // for each expert, its index here or -1; null if all are here, in order
  u32 count, top_k, experts;
  int ids_are_wide, active_per_pair;

  // As it was loaded. Widening or testing a value would stall until it has arrived.
  struct Choice {
    int low = -1, high = 0;
    u32 on = false;
  };

  // Only loads, so that those of several pairs can be in flight together. A kernel that routes for
  // itself asks only for the mask, and sets `low`.
  DEVICE Choice load(u32 pair, bool with_id = true) const {
    Choice choice;
    if (pair >= count) return choice;
    const int* words = static_cast<const int*>(ids) + (u64(pair) << ids_are_wide);
    if (with_id) choice.low = words[0];
    if (with_id && ids_are_wide) choice.high = words[1];
    choice.on = true;
    if (active) choice.on = active[active_per_pair ? pair : pair / top_k];
    return choice;
  }

  DEVICE i64 id(const Choice& choice) const {
    return ids_are_wide ? i64(choice.high) << 32 | u32(choice.low) : choice.low;
  }

  // By the whole CTA, ahead of pdl_wait(), so that no lookup waits for DRAM.
  DEVICE void prefetch_table() const {
    if (local_of && threadIdx.x * 8 < experts) prefetch_l1(local_of + threadIdx.x * 8);
  }

  // -1 for a pair that is masked, has a bad id, or belongs to an expert that is not here.
  DEVICE int local_expert(const Choice& choice) const {
    if (!choice.on || u64(id(choice)) >= experts) return -1;
    return local_of ? local_of[choice.low] : choice.low;
  }
};
