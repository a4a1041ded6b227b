// A decode step's router in one launch. Of the CTAs that project the same 16 tokens, the last to
// finish selects for them, with a warp for each. No CTA waits for another.
//
// For a fused FP8 layer on one rank, further CTAs quantise x meanwhile, which saves it a launch.
// The other constants are those of logits.cuh and selection.cuh.
#include "logits.cuh"
#include "quantize.cuh"
#include "selection.cuh"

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

// By the whole CTA, after its stores. The last one leaves the counter at zero.
DEVICE bool is_last_to_finish(u32* finished) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 &&
                          atom_acq_rel_gpu_inc(finished, COLUMNS - 1) == COLUMNS - 1);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    route_few(const uint4* x, const __grid_constant__ RouterParams router, Logit* scores,
              u32* finished, float* weights, int* ids, u32 tokens, u8* codes, float* scales) {
  const logits::Tile tile;
  const u32 gemm_ctas = ceil_div(tokens, 16) * COLUMNS;
  if (blockIdx.x < gemm_ctas) tile.prefetch(router.weight);
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.x >= gemm_ctas) return quantize_x(x, tokens, codes, scales, blockIdx.x - gemm_ctas);

  const u32 bias = tile.has_logit(tokens) ? router.load_logit_bias(tile.expert) : 0;
  const float logit = router.with_logit_bias(tile.project(x, router.weight, tokens), bias);
  if (tile.has_logit(tokens)) scores[tile.token * EXPERTS + tile.expert] = from_float<Logit>(logit);
  const u32 token = tile.first_token + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (!is_last_to_finish(finished + blockIdx.x / COLUMNS) || token >= tokens) return;

  const Logit* row = scores + token * EXPERTS;
  const selection::Selection chosen(row, static_cast<const selection::Bias*>(router.bias));
  const float weight = chosen.weight(row, router.scale);
  if (lane >= TOP_K) return;
  weights[token * TOP_K + lane] = weight;
  ids[token * TOP_K + lane] = chosen.expert;
}
