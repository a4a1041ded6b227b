// The router's GEMM for a few tokens. K is dealt out to 16 parts, 32 values at a time, and the
// parts' sums are added in order. So a logit has the same bits from both functions.
#pragma once
#include "values.cuh"

namespace logits {

using Value = JIT_VALUE;  // bf16 or fp16, of x and of the weight
constexpr u32 EXPERTS = JIT_EXPERTS;
constexpr u32 VECTORS = JIT_HIDDEN / 8;

constexpr u32 PARTS = 16, STEPS = ceil_div(VECTORS, 4 * PARTS), AT_ONCE = STEPS < 7 ? STEPS : 7;
// A CTA of THREADS takes a tile of 16 tokens and 8 experts, with a part in each warp.
constexpr u32 THREADS = 32 * PARTS, COLUMNS = ceil_div(EXPERTS, 8);

#define MMA(type)                                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                       \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                             \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(weights.x), "r"(weights.y));

DEVICE void mma(float (&acc)[4], uint2 upper, uint2 lower, uint2 weights) {
  if constexpr (same_type<Value, bf16>) MMA("bf16")
  if constexpr (same_type<Value, fp16>) MMA("f16")
}

// Any order along K will do if both operands share it, so a lane has 16 contiguous bytes.
DEVICE void mma(float (&acc)[4], uint4 a, uint4 b, uint4 w) {
  mma(acc, uint2{a.x, a.y}, uint2{b.x, b.y}, uint2{w.x, w.y});
  mma(acc, uint2{a.z, a.w}, uint2{b.z, b.w}, uint2{w.z, w.w});
}

DEVICE uint4 vector_of(const uint4* rows, u32 count, u32 row, u32 vector) {
  return row < count && vector < VECTORS ? ld_global_v4(rows + row * VECTORS + vector) : uint4{};
}

// By `threads` threads, the rows of the experts from `first` up to `end`.
DEVICE void prefetch(const uint4* weight, u32 first, u32 end, u32 threads) {
  for (u32 i = first * VECTORS + 8 * threadIdx.x; i < end * VECTORS; i += 8 * threads)
    prefetch_l2(weight + i);
}

// A CTA's tile, and the logit of each of its first 128 threads.
struct Tile {
  u32 first_token = blockIdx.x / COLUMNS * 16, first_expert = blockIdx.x % COLUMNS * 8;
  u32 token = first_token + threadIdx.x / 8, expert = first_expert + threadIdx.x % 8;

  DEVICE bool has_logit(u32 tokens) const {
    return threadIdx.x < 128 && token < tokens && expert < EXPERTS;
  }

  DEVICE void prefetch(const uint4* weight) const {
    logits::prefetch(weight, first_expert, min(first_expert + 8, EXPERTS), THREADS);
  }

  DEVICE float project(const uint4* x, const uint4* weight, u32 tokens) const {
    __shared__ float partial[PARTS][16][8];
    const u32 warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    float acc[4] = {};
    for (u32 first = 0; first < STEPS; first += AT_ONCE) {
      uint4 upper[AT_ONCE], lower[AT_ONCE], weights[AT_ONCE];
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) {
        const u32 vector = ((first + i) * PARTS + warp) * 4 + quarter;
        weights[i] = vector_of(weight, EXPERTS, first_expert + row, vector);
        upper[i] = vector_of(x, tokens, first_token + row, vector);
        lower[i] = vector_of(x, tokens, first_token + row + 8, vector);
      }
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) mma(acc, upper[i], lower[i], weights[i]);
    }
#pragma unroll
    for (u32 i = 0; i < 4; ++i) partial[warp][row + i / 2 * 8][2 * quarter + i % 2] = acc[i];
    __syncthreads();
    float total = 0;
#pragma unroll
    for (u32 i = 0; i < PARTS && threadIdx.x < 128; ++i)
      total += partial[i][threadIdx.x / 8][threadIdx.x % 8];
    return total;
  }
};

// One token's logit for one expert, by one warp. The parts take the place of both the tokens and
// the experts, 8 at a time, and their sums lie on the diagonal.
DEVICE float project_one(const uint4* x, const uint4* weight, u32 expert) {
  const u32 lane = threadIdx.x % 32;
  float acc[2][4] = {};
#pragma unroll 1
  for (u32 first = 0; first < STEPS; first += AT_ONCE) {
    uint4 values[2 * AT_ONCE], weights[2 * AT_ONCE];
#pragma unroll
    for (u32 i = 0; i < 2 * AT_ONCE; ++i) {
      weights[i] = vector_of(weight, EXPERTS, expert, (2 * first + i) * 32 + lane);
      values[i] = vector_of(x, 1, 0, (2 * first + i) * 32 + lane);
    }
#pragma unroll
    for (u32 i = 0; i < 2 * AT_ONCE; ++i) mma(acc[i % 2], values[i], uint4{}, weights[i]);
  }
  float total = 0;
#pragma unroll
  for (u32 i = 0; i < PARTS; ++i)
    total += __shfl_sync(ALL_LANES, acc[i / 8][i % 2], i % 8 * 4 + i % 8 / 2);
  return total;
}

// One poll of a token's fp32 logits by one warp, which copies them to `row`. Returns the first
// expert from `start` on, and round the end, whose logit is UNWRITTEN; EXPERTS if there is none.
template <class Logit> DEVICE u32 poll(const u32* words, Logit* row, u32 start = 0) {
  constexpr u32 PASSES = ceil_div(EXPERTS, 32);
  u32 seen[PASSES], gap = EXPERTS;
#pragma unroll
  for (u32 i = 0, e = threadIdx.x % 32; i < PASSES; ++i, e += 32)
    seen[i] = e < EXPERTS ? ld_relaxed_gpu(words + e) : 0;
#pragma unroll
  for (u32 i = 0, e = threadIdx.x % 32; i < PASSES; ++i, e += 32) {
    if (seen[i] == UNWRITTEN) gap = min(gap, (e + EXPERTS - start) % EXPERTS);
    if (e < EXPERTS) row[e] = from_float<Logit>(__uint_as_float(seen[i]));
  }
  gap = __reduce_min_sync(ALL_LANES, gap);
  return gap == EXPERTS ? EXPERTS : (start + gap) % EXPERTS;
}

}  // namespace logits

// A layer's router, for kernels that both project and select.
struct RouterParams {
  const uint4* weight;
  const void* logit_bias;  // or null
  const void* bias;
  float scale;
  int logit_bias_type;  // a `FloatType`

  // Loading and adding are apart, so that the load is in flight during the GEMM.
  DEVICE u32 load_logit_bias(u32 expert) const {
    return logit_bias ? load_float_bits(logit_bias, logit_bias_type, expert) : 0;
  }

  DEVICE float with_logit_bias(float product, u32 bits) const {
    return product + float_of_bits(bits, logit_bias_type);
  }
};
