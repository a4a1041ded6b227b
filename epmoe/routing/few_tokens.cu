// A decode step's router in one launch. Of the CTAs that project the same 16 tokens, the last to
// start selects for them, with a warp for each. So it waits only for CTAs that are running. Logits
// are their own flags, which saves a release and an acquire. It resets them once it has read them.
//
// For a fused FP8 layer on one rank, further CTAs quantise x meanwhile, which saves it a launch.
// The other constants are those of logits.cuh and selection.cuh.
#include "logits.cuh"
#include "quantize.cuh"
#include "selection.cuh"
#include "spin.cuh"

constexpr int FP8_GROUP = JIT_FP8_GROUP;  // values of x that share a scale

using logits::COLUMNS, logits::EXPERTS, logits::THREADS, logits::VECTORS;
using selection::Logit, selection::TOP_K;

// A vector of x in each thread. A row is padded to whole groups, so that none spans two warps.
DEVICE void quantize_x(const uint4* x, u32 tokens, u8* codes, float* scales, u32 cta) {
  constexpr u32 PER_GROUP = FP8_GROUP / 8, GROUPS = ceil_div(VECTORS, PER_GROUP);
  const u32 index = cta * THREADS + threadIdx.x;
  const u32 token = index / (GROUPS * PER_GROUP), position = index % (GROUPS * PER_GROUP);
  const uint4 vector = logits::vector_of(x, tokens, token, position);
  QuantizedVector<logits::Value, TO_FP8> quantized;
  quantized.quantize(vector, group_peak<logits::Value, FP8_GROUP>(vector));
  if (token < tokens && position < VECTORS)
    quantized.store<PER_GROUP>(codes + token * VECTORS * 8, scales + token * GROUPS, position);
}

// A launch finds `scores` UNWRITTEN and the counters `started` at zero, and leaves them so.
extern "C" __global__ void __launch_bounds__(THREADS)
    route_few(const uint4* x, const __grid_constant__ RouterParams router, u32* scores,
              u32* started, float* weights, int* ids, u32 tokens, u8* codes, float* scales) {
  extern __shared__ __align__(16) Logit rows[];  // of 16 tokens
  const logits::Tile tile;
  const u32 gemm_ctas = ceil_div(tokens, 16) * COLUMNS;
  if (blockIdx.x < gemm_ctas) tile.prefetch(router.weight);
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.x >= gemm_ctas) return quantize_x(x, tokens, codes, scales, blockIdx.x - gemm_ctas);

  u32* counter = started + blockIdx.x / COLUMNS;
  const u32 turn = threadIdx.x ? 0 : atom_relaxed_gpu_inc(counter, COLUMNS - 1);
  const u32 bias = tile.has_logit(tokens) ? router.load_logit_bias(tile.expert) : 0;
  const float logit = router.with_logit_bias(tile.project(x, router.weight, tokens), bias);
  if (tile.has_logit(tokens))
    st_relaxed_gpu(scores + tile.token * EXPERTS + tile.expert, __float_as_uint(logit));
  const u32 token = tile.first_token + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (!__syncthreads_or(turn == COLUMNS - 1) || token >= tokens) return;

  Logit* row = rows + threadIdx.x / 32 * EXPERTS;
  spin_until([&] { return logits::poll(scores + token * EXPERTS, row) == EXPERTS; });
  for (u32 e = lane; e < EXPERTS; e += 32) st_relaxed_gpu(scores + token * EXPERTS + e, UNWRITTEN);
  __syncwarp();
  const selection::Selection chosen(row, static_cast<const selection::Bias*>(router.bias));
  const float weight = chosen.weight(row, router.scale);
  if (lane >= TOP_K) return;
  weights[token * TOP_K + lane] = weight;
  ids[token * TOP_K + lane] = chosen.expert;
}
