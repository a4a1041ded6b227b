// A warp picks one token's experts. Each lane sorts its share of the row in registers; then, TOP_K
// times, a warp-wide maximum finds the best of the lanes' heads and that lane moves on to its next.
#pragma once
#include "values.cuh"

namespace selection {

enum class Scoring { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };  // the table of scorings.py

using Logit = JIT_LOGIT;
using Bias = JIT_BIAS;
constexpr int EXPERTS = JIT_EXPERTS;
constexpr int TOP_K = JIT_TOP_K;
constexpr Scoring SCORING = JIT_SCORING;
constexpr bool SOFTMAX = SCORING == Scoring::SOFTMAX;  // the others score each logit by itself
constexpr bool RENORMALIZE = JIT_RENORMALIZE;
constexpr bool BIASED = JIT_BIASED;
constexpr int GROUPS = JIT_GROUPS;  // of experts; 1 if the model has none
constexpr int TOP_GROUPS = JIT_TOP_GROUPS;
constexpr int GROUP_LANES = JIT_GROUP_LANES;        // the lanes that share a group
constexpr int CHUNK = JIT_CHUNK;                    // adjacent values that a lane takes
constexpr int ALIGNED_VALUES = JIT_ALIGNED_VALUES;  // how many of those one load may fetch

constexpr int GROUP_SIZE = EXPERTS / GROUPS;
constexpr int GROUPS_ABREAST = 32 / GROUP_LANES;
constexpr int LANE_GROUPS = (GROUPS + GROUPS_ABREAST - 1) / GROUPS_ABREAST;
constexpr int GROUP_VALUES = (GROUP_SIZE + GROUP_LANES - 1) / GROUP_LANES;  // in one lane
constexpr int VALUES = LANE_GROUPS * GROUP_VALUES;
constexpr float LOWEST_FLOAT = -3.402823466e38f;

template <int N> constexpr int CEIL_LOG2 = 1 + CEIL_LOG2<(N + 1) / 2>;
template <> constexpr int CEIL_LOG2<1> = 0;

template <class T> struct alignas(ALIGNED_VALUES * sizeof(T)) Chunk { T values[CHUNK]; };

// A lane's place in the row. Where the lanes do not divide it evenly, some values are padding.
struct Share {
  u32 lane;

  DEVICE u32 group(int value) const {
    return value / GROUP_VALUES * GROUPS_ABREAST + lane / GROUP_LANES;
  }
  DEVICE u32 place_in_group(int value) const {
    const int own = value % GROUP_VALUES;
    return (own / CHUNK * GROUP_LANES + lane % GROUP_LANES) * CHUNK + own % CHUNK;
  }
  DEVICE u32 expert(int value) const { return group(value) * GROUP_SIZE + place_in_group(value); }
  DEVICE bool holds(int value) const {
    return VALUES * 32 == EXPERTS || (group(value) < GROUPS && place_in_group(value) < GROUP_SIZE);
  }

  // Padding reads as NaN, which weighs nothing and adds nothing to a group.
  template <class T> DEVICE void load(const T* row, float (&values)[VALUES]) const {
#pragma unroll
    for (int i = 0; i < VALUES; i += CHUNK) {
      const auto chunk = *reinterpret_cast<const Chunk<T>*>(row + (holds(i) ? expert(i) : 0));
#pragma unroll
      for (int j = 0; j < CHUNK; ++j) {
        values[i + j] = holds(i) ? to_float(chunk.values[j]) : __uint_as_float(0x7fffffffu);
      }
    }
  }
};

// Floats as unsigned integers of the same order, with NaN as 0 and both zeros alike.
DEVICE u32 to_ordered(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return value != value ? 0 : bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

DEVICE float from_ordered(u32 ordered) {
  return __uint_as_float(ordered ^ (u32(int(~ordered) >> 31) | 0x80000000u));
}

// A key is an expert's merit above its reversed id, so keys are distinct and the lower id wins a
// tie. Key 0 is out of the running. A 16-bit logit leaves room for the id in the same word.
constexpr u32 ID_MASK = 2047;
constexpr bool NARROW_KEYS = !BIASED && sizeof(Logit) == 2;
template <bool NARROW> struct KeyType { using type = u64; };
template <> struct KeyType<true> { using type = u32; };
using Key = KeyType<NARROW_KEYS>::type;

DEVICE Key make_key(u32 merit, u32 expert) {
  return (NARROW_KEYS ? Key(merit & ~ID_MASK) : Key(u64(merit) << 32)) | (ID_MASK - expert);
}

DEVICE u32 warp_max(u32 key) { return __reduce_max_sync(ALL_LANES, key); }

DEVICE u64 warp_max(u64 key) {
  const u32 high = warp_max(u32(key >> 32));
  return u64(high) << 32 | warp_max(u32(key >> 32) == high ? u32(key) : 0u);
}

template <int LANES> DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int step = 0; step < CEIL_LOG2<LANES>; ++step) {
    value += __shfl_xor_sync(ALL_LANES, value, 1 << step);
  }
  return value;
}

// Batcher's merge exchange, which sorts any length with a fixed sequence of comparisons.
DEVICE void sort_descending(Key (&keys)[VALUES]) {
  constexpr int LEVELS = CEIL_LOG2<VALUES>;
#pragma unroll
  for (int level = LEVELS - 1; level >= 0; --level) {
#pragma unroll
    for (int pass = LEVELS; pass > 0; --pass) {
      const bool merging = pass < LEVELS;
      const int distance = merging ? (1 << pass) - (1 << level) : 1 << level;
#pragma unroll
      for (int i = 0; i < VALUES; ++i) {
        if (pass > level && i + distance < VALUES && (i >> level & 1) == merging) {
          const Key first = keys[i], second = keys[i + distance];
          keys[i] = first > second ? first : second;
          // For wide keys, min() would cost a second comparison.
          keys[i + distance] = NARROW_KEYS ? min(first, second) : first ^ second ^ keys[i];
        }
      }
    }
  }
}

// Lane k gets the k-th best expert, and the lanes past TOP_K get expert 0.
DEVICE u32 pick_best(Key (&keys)[VALUES], u32 lane) {
  sort_descending(keys);
  u32 picked = ID_MASK;
#pragma unroll
  for (int k = 0; k < TOP_K; ++k) {
    const Key best = warp_max(keys[0]);
    if (lane == k) picked = u32(best);
    const bool won = u32(keys[0]) == u32(best);
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
      keys[i] = !won ? keys[i] : i + 1 < VALUES ? keys[i + 1] : 0;
    }
  }
  return ~picked & ID_MASK;
}

// The best merit in a group or, with a bias, the sum of the best two.
DEVICE u32 group_merit(const u32* merits) {
  u32 first = 0, second = 0;
#pragma unroll
  for (int i = 0; i < GROUP_VALUES; ++i) {
    second = max(second, min(first, merits[i]));
    first = max(first, merits[i]);
  }
#pragma unroll
  for (int step = 0; step < CEIL_LOG2<GROUP_LANES>; ++step) {
    const u32 other = __shfl_xor_sync(ALL_LANES, first, 1 << step);
    if (BIASED) second = max(second, __shfl_xor_sync(ALL_LANES, second, 1 << step));
    second = max(second, min(first, other));
    first = max(first, other);
  }
  return BIASED && second ? to_ordered(from_ordered(first) + from_ordered(second)) : first;
}

// A group stays in the running if fewer than TOP_GROUPS others beat it.
DEVICE void drop_losing_groups(Key (&keys)[VALUES], const u32 (&merits)[VALUES], Share share) {
  u32 own[LANE_GROUPS], beaten_by[LANE_GROUPS] = {};
#pragma unroll
  for (int g = 0; g < LANE_GROUPS; ++g) own[g] = group_merit(merits + g * GROUP_VALUES);
#pragma unroll
  for (int held = 0; held < LANE_GROUPS; ++held) {
#pragma unroll(LANE_GROUPS == 1 ? GROUPS_ABREAST : 1)
    for (int column = 0; column < GROUPS_ABREAST; ++column) {
      const u32 rival = held * GROUPS_ABREAST + column;
      const u32 merit = __shfl_sync(ALL_LANES, own[held], column * GROUP_LANES);
#pragma unroll
      for (int g = 0; g < LANE_GROUPS; ++g) {
        beaten_by[g] += rival < share.group(g * GROUP_VALUES) ? merit >= own[g] : merit > own[g];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    if (beaten_by[i / GROUP_VALUES] >= TOP_GROUPS) keys[i] = 0;
  }
}

// exp(logit - peak), where +inf logits share the weight and a NaN has none. The peak is not -inf.
DEVICE float softmax_term(float logit, float peak) {
  return expf(logit == peak ? 0.0f : fmaxf(logit - peak, LOWEST_FLOAT));
}

// +inf counts as the largest float, and NaN stays NaN.
DEVICE float sqrt_softplus(float logit) {
  constexpr float TAIL = 20.0f;  // beyond it softplus(x) is x, or exp(x) on the left
  // On the left, softplus underflows long before its root does.
  const float power = expf(logit > -TAIL ? logit : 0.5f * logit);
  const float root = sqrtf(logit > TAIL ? fminf(logit, -LOWEST_FLOAT) : log1pf(power));
  return logit > -TAIL ? root : power;
}

// The score of a scoring other than softmax. `FAST` allows what is close enough to rank by.
template <bool FAST> DEVICE float own_score(float logit) {
  if constexpr (SCORING == Scoring::SQRT_SOFTPLUS) return sqrt_softplus(logit);
  else return FAST ? __fdividef(1.0f, 1.0f + __expf(-logit)) : 1.0f / (1.0f + expf(-logit));
}

// By a whole warp, for one row of logits. Lane k gets the k-th expert.
struct Selection {
  u32 expert;
  float peak = LOWEST_FLOAT, total = 0.0f;  // of a softmax

  Selection() = default;

  DEVICE Selection(const Logit* row, const Bias* bias) {
    const Share share{threadIdx.x % 32};
    float values[VALUES], shifts[VALUES], terms[VALUES];
    share.load(row, values);
    if (BIASED) share.load(bias, shifts);

    // The row's total cancels on renormalising, so without a bias only the winners need an exp.
    if (SOFTMAX) {
#pragma unroll
      for (int i = 0; i < VALUES; ++i) peak = fmaxf(peak, values[i]);
      peak = from_ordered(warp_max(to_ordered(peak)));
    }
    if (SOFTMAX && (BIASED || !RENORMALIZE)) {
#pragma unroll
      for (int i = 0; i < VALUES; ++i) total += terms[i] = softmax_term(values[i], peak);
      total = fmaxf(sum_over_lanes<32>(total), 1.0f);  // below 1 only when every term is 0
    }

    u32 merits[VALUES];
    Key keys[VALUES];
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
      float merit = values[i];
      // Fast arithmetic is close enough to rank by; `weight` computes the scores anew.
      if (BIASED && SOFTMAX && merit == merit) merit = __fdividef(terms[i], total) + shifts[i];
      if (BIASED && !SOFTMAX) merit = own_score<true>(merit) + shifts[i];
      merits[i] = to_ordered(merit);
      keys[i] = share.holds(i) ? make_key(merits[i], share.expert(i)) : 0;
    }
    if constexpr (GROUPS > 1) drop_losing_groups(keys, merits, share);
    expert = pick_best(keys, share.lane);
  }

  // By the whole warp too.
  DEVICE float weight(const Logit* row, float scale) const {
    const float logit = to_float(row[expert]);
    float score = SOFTMAX ? softmax_term(logit, peak) : own_score<false>(logit);
    if (threadIdx.x % 32 >= TOP_K || logit != logit) score = 0.0f;
    const float sum = RENORMALIZE ? sum_over_lanes<TOP_K>(score) : total;
    if (threadIdx.x % 32 >= TOP_K) return 0.0f;
    if (RENORMALIZE || SOFTMAX) score /= sum > 0.0f ? sum : 1.0f;
    constexpr bool MAY_OVERFLOW = SCORING == Scoring::SQRT_SOFTPLUS && !RENORMALIZE;
    return MAY_OVERFLOW ? fminf(fmaxf(score * scale, LOWEST_FLOAT), -LOWEST_FLOAT) : score * scale;
  }
};

}  // namespace selection
