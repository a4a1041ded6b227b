// `route`, with a warp for each token. Its constants are those of selection.cuh.
#include "selection.cuh"

constexpr int MAX_WARPS = JIT_MAX_WARPS;  // of a CTA

using namespace selection;

extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS)
route(const Logit* logits, i64 row_stride, const Bias* bias, float* weights, int* ids,
      int* source_rows, u32 tokens, float scale) {
  const u32 token = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const Logit* row = logits + token * row_stride;
  pdl_wait();
  pdl_launch_dependents();
  if (token >= tokens) return;

  const Selection chosen(row, bias);
  const float weight = chosen.weight(row, scale);
  if (lane >= TOP_K) return;
  weights[token * TOP_K + lane] = weight;
  ids[token * TOP_K + lane] = chosen.expert;
  if (source_rows) source_rows[token * TOP_K + lane] = lane * tokens + token;
}
