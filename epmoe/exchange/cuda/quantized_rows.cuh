// Quantisation on the way out: FP8 e4m3 with a scale per group, or int8 with one per row.
#pragma once
#include "quantize.cuh"
#include "rows.cuh"

namespace exchange {

DEVICE float row_peak(const uint4* row) {
  u32 peak = 0;
#pragma unroll 4
  for (int i = lane_id(); i < VALUE_VECTORS; i += 32) peak = max(peak, peak_bits<Value>(row[i]));
  return __uint_as_float(__reduce_max_sync(ALL_LANES, peak));
}

template <int KIND, int UNROLL> struct QuantizedSegment {
  using Source = Segment<VALUE_VECTORS, UNROLL>;
  QuantizedVector<Value, KIND> vectors[UNROLL];

  DEVICE QuantizedSegment(const Source& source, float peak_of_row) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const uint4 vector = source.vectors[u];
      const float peak = KIND == TO_FP8 ? group_peak<Value, FP8_GROUP>(vector) : peak_of_row;
      vectors[u].quantize(vector, peak);
    }
  }

  DEVICE void store(uint4* row, float* row_scales, int segment) const {
    constexpr int PER_SCALE = KIND == TO_FP8 ? FP8_GROUP / VECTOR_VALUES<Value> : VALUE_VECTORS;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (Source::inside(segment, u))
        vectors[u].template store<PER_SCALE>(row, row_scales, Source::position(segment, u));
    }
  }
};

}  // namespace exchange
