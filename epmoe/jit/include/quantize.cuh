// From 16 bytes of values to FP8 e4m3 or int8 codes, with the bits of quantization.py.
#pragma once
#include "values.cuh"

enum Quantization { AS_GIVEN = 0, TO_FP8 = 1, TO_INT8 = 2 };

// Magnitudes compare as integers, which keeps a NaN where fmaxf would drop it.
template <class T> DEVICE u32 peak_bits(uint4 vector) {
  float values[VECTOR_VALUES<T>];
  unpack<T>(vector, values);
  u32 peak = __float_as_uint(1e-10f);  // so that a row of zeros has a usable scale
#pragma unroll
  for (float value : values) peak = max(peak, __float_as_uint(value) & 0x7fffffff);
  return peak;
}

// By a whole warp, in which neighbouring lanes hold the GROUP values that share a scale.
template <class T, int GROUP> DEVICE float group_peak(uint4 vector) {
  u32 peak = peak_bits<T>(vector);
#pragma unroll
  for (int distance = 1; distance < GROUP / VECTOR_VALUES<T>; distance *= 2)
    peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, distance));
  return __uint_as_float(peak);
}

// Rounds to nearest even, and saturates.
DEVICE u32 to_e4m3(float value) {
#if __CUDA_ARCH__ >= 890
  return pack_e4m3x2(value, 0.f);
#else
  if (value != value) return 0x7f;
  const float magnitude = fminf(fabsf(value), 448.f);
  const u32 bits = __float_as_uint(magnitude);
  const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const u32 code = magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 0x1p9f) : normal;
  return code | (__float_as_uint(value) >> 24 & 0x80);
#endif
}

DEVICE u32 to_int8(float value) { return max(-127, min(127, __float2int_rn(value))) & 0xff; }

template <class T, int KIND> struct QuantizedVector {
  struct alignas(VECTOR_VALUES<T>) Codes {
    u32 words[VECTOR_VALUES<T> / 4];
  };
  Codes codes = {};
  float scale;

  DEVICE void quantize(uint4 vector, float peak) {
    constexpr float LIMIT = KIND == TO_FP8 ? 448.f : 127.f;
    const float factor = __fdiv_rn(LIMIT, peak);
    scale = __fdiv_rn(peak, LIMIT);
    float values[VECTOR_VALUES<T>];
    unpack<T>(vector, values);
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES<T>; ++i) {
      const float scaled = __fmul_rn(values[i], factor);
      codes.words[i / 4] |= (KIND == TO_FP8 ? to_e4m3(scaled) : to_int8(scaled)) << i % 4 * 8;
    }
  }

  // As the vector at `position` of a row in which VECTORS_PER_SCALE of them share a scale.
  template <int VECTORS_PER_SCALE> DEVICE void store(void* row, float* scales, int position) const {
    static_cast<Codes*>(row)[position] = codes;
    if (position % VECTORS_PER_SCALE == 0) scales[position / VECTORS_PER_SCALE] = scale;
  }
};
