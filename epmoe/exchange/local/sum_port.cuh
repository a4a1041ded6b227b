// How a round ends in a world of one, for combine.cu and for kernels that sum their own rows.
#pragma once
#include "exchange/cuda/rows.cuh"
#include "exchange/local/port.cuh"

using exchange::BadId;

struct LocalCombine {
  const uint4* y;
  const int* pair_rows;  // each pair's row of y; if null, the pair's own number
  const void* weights;
  const uint4* shared;
  const float* shared_gates;
  uint4* out;
  u64* expert_load;
  BadId* bad_id;
  int tokens, shared_experts;
  int weight_type;  // a `FloatType`

  // 16 bytes of a row in each lane. Rows are added in the order of k.
  using Sum = exchange::Sum<1>;

  // Adds the shared rows and stores. Lane 0 holds the vector `first` of a 512-byte `segment`.
  DEVICE void finish(Sum& sum, bool token_is_on, u32 token, u32 segment, u32 first = 0) const {
    if constexpr (exchange::REDUCED) sum.round();  // as the rank's sum is, before it travels
    const int experts = token_is_on ? shared_experts : 0;
    sum.add_shared(shared + first, shared_gates, experts, tokens, token, segment);
    sum.store(out + u64(token) * exchange::VALUE_VECTORS + first, segment);
  }

  // Once for each pair, by lane k: counts the load, and notes a bad id.
  DEVICE void account(i64 id, bool on, bool served, u32 token) const {
    if (served) atomicAdd(expert_load + id, 1ull);
    if (on && (id < -1 || id >= exchange::EXPERTS)) bad_id->note(id, token, lane_id());
  }
};
