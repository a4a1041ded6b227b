// The router's GEMM for a few tokens. A CTA takes 16 tokens and 8 experts, and its warps split K.
// Unlike a BLAS kernel, it takes part in PDL with the kernels before and after it.
//
// For a fused FP8 layer on one rank, further CTAs quantise x meanwhile, which saves it a launch.
#include "quantize.cuh"

using Value = JIT_VALUE;  // bf16 or fp16, of x and of the weight
using Logit = JIT_LOGIT;  // float, or Value
constexpr u32 EXPERTS = JIT_EXPERTS;
constexpr int HIDDEN = JIT_HIDDEN;
constexpr int THREADS = JIT_THREADS;
constexpr int FP8_GROUP = JIT_FP8_GROUP;  // values of x that share a scale

constexpr u32 WARPS = THREADS / 32, VECTORS = HIDDEN / 8;
constexpr u32 STEPS = (VECTORS + 4 * WARPS - 1) / (4 * WARPS);

#define MMA(type)                                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                       \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                             \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(weights.x), "r"(weights.y));

// Any order along K will do if both operands share it, so a lane loads 16 contiguous bytes.
DEVICE void mma(float (&acc)[4], uint2 upper, uint2 lower, uint2 weights) {
  if constexpr (same_type<Value, bf16>) MMA("bf16")
  if constexpr (same_type<Value, fp16>) MMA("f16")
}

DEVICE uint4 vector_of(const uint4* rows, u32 count, u32 row, u32 vector) {
  return row < count && vector < VECTORS ? ld_global_v4(rows + row * VECTORS + vector) : uint4{};
}

// A vector of x in each thread. A row is padded to whole groups, so that none spans two warps.
DEVICE void quantize_x(const uint4* x, u32 tokens, u8* codes, float* scales, u32 cta) {
  constexpr u32 GROUPS = ceil_div(HIDDEN, FP8_GROUP), PER_GROUP = FP8_GROUP / 8;
  const u32 index = cta * THREADS + threadIdx.x;
  const u32 token = index / (GROUPS * PER_GROUP), position = index % (GROUPS * PER_GROUP);
  pdl_wait();
  pdl_launch_dependents();
  const uint4 vector = vector_of(x, tokens, token, position);
  QuantizedVector<Value, TO_FP8> quantized;
  quantized.quantize(vector, group_peak<Value, FP8_GROUP>(vector));
  if (token < tokens && position < VECTORS)
    quantized.store<PER_GROUP>(codes + token * HIDDEN, scales + token * GROUPS, position);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    project_few(const uint4* x, const uint4* weight, Logit* logits, u32 tokens, u8* codes,
                float* scales) {
  __shared__ float partial[WARPS][16][8];
  constexpr u32 COLUMNS = (EXPERTS + 7) / 8, AT_ONCE = STEPS < 7 ? STEPS : 7;
  const u32 gemm_ctas = ceil_div(tokens, 16) * COLUMNS;
  if (blockIdx.x >= gemm_ctas) return quantize_x(x, tokens, codes, scales, blockIdx.x - gemm_ctas);
  const u32 warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const u32 first_token = blockIdx.x / COLUMNS * 16, first_expert = blockIdx.x % COLUMNS * 8;
  const u32 end = min(first_expert + 8, EXPERTS) * VECTORS;
  for (u32 i = first_expert * VECTORS + 8 * threadIdx.x; i < end; i += 8 * THREADS)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + i));
  pdl_wait();
  pdl_launch_dependents();

  float acc[4] = {};
  for (u32 first = 0; first < STEPS; first += AT_ONCE) {
    uint4 upper[AT_ONCE], lower[AT_ONCE], weights[AT_ONCE];
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; ++i) {
      const u32 vector = ((first + i) * WARPS + warp) * 4 + quarter;
      weights[i] = vector_of(weight, EXPERTS, first_expert + row, vector);
      upper[i] = vector_of(x, tokens, first_token + row, vector);
      lower[i] = vector_of(x, tokens, first_token + row + 8, vector);
    }
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; ++i) {
      const uint4 a = upper[i], b = lower[i], w = weights[i];
      mma(acc, {a.x, a.y}, {b.x, b.y}, {w.x, w.y});
      mma(acc, {a.z, a.w}, {b.z, b.w}, {w.z, w.w});
    }
  }
#pragma unroll
  for (u32 i = 0; i < 4; ++i) partial[warp][row + i / 2 * 8][2 * quarter + i % 2] = acc[i];
  __syncthreads();

  const u32 token = first_token + threadIdx.x / 8, expert = first_expert + threadIdx.x % 8;
  if (threadIdx.x >= 128 || token >= tokens || expert >= EXPERTS) return;
  float total = 0;
#pragma unroll
  for (u32 i = 0; i < WARPS; ++i) total += partial[i][threadIdx.x / 8][threadIdx.x % 8];
  logits[token * EXPERTS + expert] = from_float<Logit>(total);
}
