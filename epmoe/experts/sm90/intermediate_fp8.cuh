// How GEMM 1's activations become FP8. 128 values of a row share a scale, as in a dispatch.
#pragma once
#include "ptx.cuh"

constexpr float LEAST_PEAK = 1e-10f;  // so that a block of zeros has a usable scale

// Keeps a NaN, where fmaxf would drop it.
DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// LANES neighbouring lanes each give the peak of their own values of one block.
template <u32 LANES> struct BlockScale {
  float scale, factor;  // the factor brings the values into FP8's range

  DEVICE explicit BlockScale(float peak) {
#pragma unroll
    for (u32 distance = 1; distance < LANES; distance *= 2)
      peak = max_nan(peak, __shfl_xor_sync(ALL_LANES, peak, distance));
    scale = peak * (1 / 448.f), factor = __fdividef(448.f, peak);
  }
};

// By a whole warp, with 8 values in each lane and so a block in 16 lanes.
struct EightCodes {
  uint2 codes;
  float scale;

  DEVICE explicit EightCodes(const float (&values)[8]) {
    float peak = LEAST_PEAK;
#pragma unroll
    for (float value : values) peak = max_nan(peak, fabsf(value));
    const BlockScale<16> block(peak);
    u32 words[2] = {};
#pragma unroll
    for (u32 i = 0; i < 8; i += 2) {
      const u32 two = pack_e4m3x2(values[i] * block.factor, values[i + 1] * block.factor);
      words[i / 4] |= two << i % 4 * 8;
    }
    codes = {words[0], words[1]}, scale = block.scale;
  }
};
