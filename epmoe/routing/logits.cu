// The router's GEMM for a few tokens, with the constants of logits.cuh. Unlike a BLAS kernel, it
// takes part in PDL with the kernels before and after it.
#include "logits.cuh"

using Logit = JIT_LOGIT;  // float, or that of x

extern "C" __global__ void __launch_bounds__(logits::THREADS)
    project_few(const uint4* x, const uint4* weight, Logit* result, u32 tokens) {
  const logits::Tile tile;
  tile.prefetch(weight);
  pdl_wait();
  pdl_launch_dependents();
  const float logit = tile.project(x, weight, tokens);
  if (tile.has_logit(tokens))
    result[tile.token * logits::EXPERTS + tile.expert] = from_float<Logit>(logit);
}
