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

// One warp's item of the sum: 512 bytes of one token. It loads the routing when it is made, so that
// this can precede the wait for the rows.
class SumItem {
 public:
  static constexpr u32 PER_TOKEN = LocalCombine::Sum::Part::PER_ROW;

  DEVICE SumItem(const LocalPairs& pairs, const LocalCombine& call, u64 item)
      : token(item / PER_TOKEN), segment(item % PER_TOKEN) {
    const u32 pair = token * exchange::TOP_K + lane_id();
    const bool holds_pair = token < call.tokens && lane_id() < exchange::TOP_K;
    const LocalPairs::Choice choice = pairs.load(holds_pair ? pair : ~0u);
    const u32 bits = holds_pair ? load_float_bits(call.weights, call.weight_type, pair) : 0;
    id = pairs.id(choice), on = choice.on, served = pairs.local_expert(choice) >= 0;
    row = served && call.pair_rows ? call.pair_rows[pair] : pair;
    lanes = __ballot_sync(ALL_LANES, served);
    token_is_on = __any_sync(ALL_LANES, on);
    weight = float_of_bits(bits, call.weight_type);
  }

  // False for an item past the last token.
  DEVICE bool sum(const LocalCombine& call) const {
    if (token >= call.tokens) return false;
    LocalCombine::Sum sum;
    const auto row_of = [&](int k) {
      return call.y + u64(__shfl_sync(ALL_LANES, row, k)) * exchange::VALUE_VECTORS;
    };
    sum.add_rows<true, 8>(lanes, row_of, weight, segment);
    call.finish(sum, token_is_on, token, segment);
    if (segment == 0) call.account(id, on, served, token);
    return true;
  }

 private:
  i64 id;
  u32 token, segment, row, lanes;
  float weight;
  bool on, served, token_is_on;
};
