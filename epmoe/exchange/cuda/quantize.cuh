// Quantisation on the way out: FP8 e4m3 with a scale per group, or int8 with one per row.
#pragma once
#include "rows.cuh"

namespace exchange {

enum Quantization { AS_GIVEN = 0, TO_FP8 = 1, TO_INT8 = 2 };

constexpr int LANE_VALUES = VECTOR_VALUES<Value>;

// Magnitudes compare as integers, which keeps a NaN where fmaxf would drop it.
DEVICE u32 peak_bits(uint4 vector) {
  float values[LANE_VALUES];
  unpack<Value>(vector, values);
  u32 peak = __float_as_uint(1e-10f);  // so that a row of zeros has a usable scale
#pragma unroll
  for (int i = 0; i < LANE_VALUES; ++i) peak = max(peak, __float_as_uint(values[i]) & 0x7fffffff);
  return peak;
}

DEVICE float row_peak(const uint4* row) {
  u32 peak = 0;
#pragma unroll 4
  for (int i = lane_id(); i < VALUE_VECTORS; i += 32) peak = max(peak, peak_bits(row[i]));
  return __uint_as_float(__reduce_max_sync(ALL_LANES, peak));
}

DEVICE float group_peak(uint4 vector) {
  u32 peak = peak_bits(vector);
#pragma unroll
  for (int distance = 1; distance < FP8_GROUP / LANE_VALUES; distance *= 2)
    peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, distance));
  return __uint_as_float(peak);
}

// In arithmetic, because Ampere has no instruction for it. Rounds to nearest even.
DEVICE u32 to_e4m3(float value) {
  if (value != value) return 0x7f;
  const float magnitude = fminf(fabsf(value), 448.f);
  const u32 bits = __float_as_uint(magnitude);
  const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const u32 code = magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 0x1p9f) : normal;
  return code | (__float_as_uint(value) >> 24 & 0x80);
}

DEVICE u32 to_int8(float value) { return max(-127, min(127, __float2int_rn(value))) & 0xff; }

template <int KIND, int UNROLL> struct QuantizedSegment {
  using Source = Segment<VALUE_VECTORS, UNROLL>;
  struct alignas(LANE_VALUES) Bytes {
    u32 words[LANE_VALUES / 4];
  };
  Bytes bytes[UNROLL] = {};
  float scales[UNROLL];

  DEVICE QuantizedSegment(const Source& source, float peak_of_row) {
    constexpr float LIMIT = KIND == TO_FP8 ? 448.f : 127.f;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const float peak = KIND == TO_FP8 ? group_peak(source.vectors[u]) : peak_of_row;
      const float factor = __fdiv_rn(LIMIT, peak);
      scales[u] = __fdiv_rn(peak, LIMIT);
      float values[LANE_VALUES];
      unpack<Value>(source.vectors[u], values);
#pragma unroll
      for (int i = 0; i < LANE_VALUES; ++i) {
        const float scaled = __fmul_rn(values[i], factor);
        bytes[u].words[i / 4] |= (KIND == TO_FP8 ? to_e4m3(scaled) : to_int8(scaled)) << i % 4 * 8;
      }
    }
  }

  DEVICE void store(uint4* row, float* row_scales, int segment) const {
    constexpr int LANES_PER_SCALE = KIND == TO_FP8 ? FP8_GROUP / LANE_VALUES : VALUE_VECTORS;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (!Source::inside(segment, u)) continue;
      const int position = Source::position(segment, u);
      reinterpret_cast<Bytes*>(row)[position] = bytes[u];
      if (position % LANES_PER_SCALE == 0) row_scales[position / LANES_PER_SCALE] = scales[u];
    }
  }
};

}  // namespace exchange
