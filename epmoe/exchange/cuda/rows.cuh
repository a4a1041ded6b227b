// Moving and summing rows. A warp takes one segment of a row at a time: UNROLL vectors of 16
// bytes for each lane, all loaded before the first is used.
#pragma once
#include "link.cuh"

constexpr int VALUE_VECTORS = HIDDEN * sizeof(VALUE) / 16;  // in a row of the config's dtype
constexpr int PAYLOAD_VECTORS = HIDDEN * PAYLOAD_BYTES / 16;  // in a row as dispatch moves it

template <int VECTORS> struct Segment {
  static constexpr u32 PER_ROW = (VECTORS + 32 * UNROLL - 1) / (32 * UNROLL);
  uint4 vectors[UNROLL];

  static DEVICE int position(int segment, int u) { return (segment * UNROLL + u) * 32 + lane_id(); }
  static DEVICE bool inside(int segment, int u) {
    return VECTORS % (32 * UNROLL) == 0 || position(segment, u) < VECTORS;
  }

  DEVICE void load(const uint4* row, int segment) {
    const uint4* first = row + position(segment, 0);
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)
      vectors[u] = inside(segment, u) ? load_streaming(first + 32 * u) : make_uint4(0, 0, 0, 0);
  }

  DEVICE void store(uint4* row, int segment) const {
    uint4* first = row + position(segment, 0);
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)
      if (inside(segment, u)) store_streaming(first + 32 * u, vectors[u]);
  }
};

// Neighbouring items go to different blocks, so that a few items still reach every SM.
DEVICE u32 first_item(u32 blocks) { return warp_id() * blocks + blockIdx.x; }

// A segment's fp32 sum: it starts from zero, and multiplies and adds in separate roundings.
struct Sum {
  float values[UNROLL][VECTOR_VALUES<VALUE>] = {};

  // Adds the `row` of each lane in `lanes`, lowest first, with BATCH rows in flight.
  template <bool WEIGHTED> DEVICE void add(u32 lanes, const uint4* row, float weight, int segment) {
    while (lanes) {
      Segment<VALUE_VECTORS> parts[BATCH];
      u32 loading = lanes;
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        if (!loading) break;
        const u64 address = __shfl_sync(ALL_LANES, u64(row), take_lowest(loading));
        parts[b].load(reinterpret_cast<const uint4*>(address), segment);
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        if (!lanes) break;
        const int lane = take_lowest(lanes);
        add<WEIGHTED>(parts[b], WEIGHTED ? __shfl_sync(ALL_LANES, weight, lane) : 1.f);
      }
    }
  }

  template <bool WEIGHTED> DEVICE void add(const Segment<VALUE_VECTORS>& part, float weight) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      float terms[VECTOR_VALUES<VALUE>];
      unpack<VALUE>(part.vectors[u], terms);
#pragma unroll
      for (int i = 0; i < VECTOR_VALUES<VALUE>; ++i)
        values[u][i] = __fadd_rn(values[u][i], WEIGHTED ? __fmul_rn(terms[i], weight) : terms[i]);
    }
  }

  DEVICE void store(uint4* row, int segment) const {
    Segment<VALUE_VECTORS> rounded;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) rounded.vectors[u] = pack<VALUE>(values[u]);
    rounded.store(row, segment);
  }
};

// Numbers the tokens of all sources. Each rank starts with itself, so that ranks do not all
// address the same peer at once.
struct Arrivals {
  int first_source;
  int end;  // in lane j: the tokens of the first j + 1 sources
  u32 count;

  DEVICE Arrivals(const Link& link, const int* tokens_of) : first_source(link.rank) {
    end = lane_id() < WORLD ? tokens_of[(first_source + lane_id()) % WORLD] : 0;
#pragma unroll
    for (int distance = 1; distance < WORLD; distance *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, end, distance);
      if (lane_id() >= distance) end += before;
    }
    count = __shfl_sync(ALL_LANES, end, WORLD - 1);
  }

  // The window slot, source * MAX_TOKENS + token, of the arrival with this number.
  DEVICE u32 slot(int number) const {
    const int passed = __popc(__ballot_sync(ALL_LANES, lane_id() < WORLD && end <= number));
    const int start = __shfl_sync(ALL_LANES, end, passed - 1);
    return u32(first_source + passed) % WORLD * MAX_TOKENS + number - (passed ? start : 0);
  }
};

// Sets every bit: NaN in each float type, and -1 in an id.
template <class Word> DEVICE void poison(Word* words, u64 count) {
  Word ones;
  memset(&ones, 0xff, sizeof ones);
  for (u64 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
    words[i] = ones;
}
