// All that other kernels may know of a world of one: which of its experts serves each pair.
#pragma once
#include "ptx.cuh"

// The caller's routing. A pair's number is token * top_k + k.
struct LocalPairs {
  const void* ids;
  const bool* active;   // null if every pair is
  const int* local_of;  // for each expert, its index here or -1; null if all are here, in order
  u32 count, top_k, experts;
  int ids_are_wide, active_per_pair;

  DEVICE i64 id(u32 pair) const {
    return ids_are_wide ? static_cast<const i64*>(ids)[pair] : static_cast<const int*>(ids)[pair];
  }

  DEVICE bool is_on(u32 pair) const {
    return !active || active[active_per_pair ? pair : pair / top_k];
  }

  // -1 for a pair that is masked, has a bad id, or belongs to an expert that is not here.
  DEVICE int local_expert(u32 pair) const {
    const i64 expert = id(pair);
    if (!is_on(pair) || u64(expert) >= experts) return -1;
    return local_of ? local_of[expert] : int(expert);
  }
};
