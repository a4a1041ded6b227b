// Moving and summing rows. A warp takes one segment of a row at a time: UNROLL vectors of 16
// bytes for each lane, all loaded before the first is used.
#pragma once
#include "context.cuh"

namespace exchange {

constexpr int VALUE_VECTORS = HIDDEN * sizeof(Value) / 16;  // in a row of the config's dtype
constexpr int PAYLOAD_VECTORS = HIDDEN * PAYLOAD_BYTES / 16;  // in a row as dispatch moves it

template <int VECTORS, int UNROLL> struct Segment {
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
      vectors[u] = inside(segment, u) ? ld_global_v4(first + 32 * u) : make_uint4(0, 0, 0, 0);
  }

  DEVICE void store(uint4* row, int segment) const {
    uint4* first = row + position(segment, 0);
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)
      if (inside(segment, u)) st_global_v4(first + 32 * u, vectors[u]);
  }
};

// A segment's fp32 sum: it starts from zero, and multiplies and adds in separate roundings.
template <int UNROLL> struct Sum {
  using Part = Segment<VALUE_VECTORS, UNROLL>;
  float values[UNROLL][VECTOR_VALUES<Value>] = {};

  // Adds `row_of(lane)` for each bit of `lanes`, lowest first, with BATCH rows in flight. Each
  // lane holds its own weight.
  template <bool WEIGHTED, int BATCH, class RowOf>
  DEVICE void add_rows(u32 lanes, RowOf row_of, float weight, int segment) {
    while (lanes) {
      Part parts[BATCH];
      u32 loading = lanes;
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        if (!loading) break;
        parts[b].load(row_of(pop_lowest_bit(loading)), segment);
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        if (!lanes) break;
        const int lane = pop_lowest_bit(lanes);
        add(parts[b], WEIGHTED ? __shfl_sync(ALL_LANES, weight, lane) : 1.f);
      }
    }
  }

  DEVICE void add(const Part& part, float weight) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      float terms[VECTOR_VALUES<Value>];
      unpack<Value>(part.vectors[u], terms);
#pragma unroll
      for (int i = 0; i < VECTOR_VALUES<Value>; ++i)
        values[u][i] = __fadd_rn(values[u][i], __fmul_rn(terms[i], weight));
    }
  }

  // Of one token, from `shared` [experts, tokens, H]. With `gates` [experts, tokens], each row is
  // scaled and rounded before it is added.
  DEVICE void add_shared(const uint4* shared, const float* gates, int experts, int tokens,
                         u32 token, int segment) {
#pragma unroll 1
    for (int s = 0; s < experts; ++s) {
      Part part;
      const u64 row = u64(s) * tokens + token;
      part.load(shared + row * VALUE_VECTORS, segment);
      if (gates) scale(part, gates[row]);
      add(part, 1.f);
    }
  }

  DEVICE Part rounded() const {
    Part part;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) part.vectors[u] = pack<Value>(values[u]);
    return part;
  }

  DEVICE void round() {
    const Part part = rounded();
    *this = {};
    add(part, 1.f);
  }

  DEVICE void store(uint4* row, int segment) const { rounded().store(row, segment); }

  static DEVICE void scale(Part& part, float factor) {
#pragma unroll
    for (uint4& vector : part.vectors) {
      float terms[VECTOR_VALUES<Value>];
      unpack<Value>(vector, terms);
#pragma unroll
      for (float& term : terms) term = __fmul_rn(term, factor);
      vector = pack<Value>(terms);
    }
  }
};

// A warp's work items, each one segment of one token. Its first two are assigned statically, round
// robin over the SMs. Later ones come from an atomic counter, because SMs differ in bandwidth, and
// are fetched one item early to hide its latency. No result depends on which warp takes an item.
struct Items {
  u32 current, upcoming, count, chunks;
  u32 counter;  // which of the ItemCounters

  DEVICE Items(u32 count, u32 chunk, u32 chunks)
      : current(warp_id() * chunks + chunk), upcoming(0), count(count), chunks(chunks),
        counter(chunk % ItemCounters::used(chunks)) {}

  DEVICE bool left() const { return current < count; }

  // Moves on, and returns the item that was current.
  DEVICE u32 take(ItemCounters& counters) {
    const u32 item = current, warps = chunks * WARPS;
    const u32 counted = __shfl_sync(ALL_LANES, upcoming, 0) * ItemCounters::used(chunks) + counter;
    current = item < warps ? item + warps : 2 * warps + counted;
    if (lane_id() == 0 && left() && 2 * warps < count)
      upcoming = atomicInc(counters.next[counter], ~0u);
    return item;
  }
};

// Numbers the tokens of all sources. Each rank starts with itself, so that ranks do not all
// address the same peer at once.
struct Arrivals {
  int first_source;
  int end;  // in lane j: the tokens of the first j + 1 sources
  u32 count;

  DEVICE Arrivals(const CommContext& comm, const int* tokens_of) : first_source(comm.rank) {
    end = lane_id() < WORLD ? tokens_of[(first_source + lane_id()) % WORLD] : 0;
    end = warp_inclusive_sum<WORLD>(end);
    count = __shfl_sync(ALL_LANES, end, WORLD - 1);
  }

  // The window slot, source * MAX_TOKENS + token, of the arrival with this number.
  DEVICE u32 slot(int number) const {
    const int passed = __popc(__ballot_sync(ALL_LANES, lane_id() < WORLD && end <= number));
    const int start = __shfl_sync(ALL_LANES, end, passed - 1);
    return u32(first_source + passed) % WORLD * MAX_TOKENS + number - (passed ? start : 0);
  }
};

// Sets every bit: NaN in each float type, and -1 in an id. The grid divides the work where the
// exchange had `failed_before`. Otherwise other CTAs may have succeeded, so each does it all.
template <class Word> DEVICE void poison(Word* words, u64 count, bool failed_before) {
  Word ones;
  memset(&ones, 0xff, sizeof ones);
  const u32 first = failed_before ? blockIdx.x : 0, ctas = failed_before ? gridDim.x : 1;
  for (u64 i = first * THREADS + threadIdx.x; i < count; i += ctas * THREADS) words[i] = ones;
}

}  // namespace exchange
