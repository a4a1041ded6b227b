// Dispatch's send phase. A token is read once, and put once into the window of each rank that
// serves one of its pairs, at a slot that is known beforehand.
#pragma once
#include "pairs.cuh"
#include "quantized_rows.cuh"
#include "signal.cuh"

namespace exchange {

constexpr int INPUT_VECTORS = QUANTIZE ? VALUE_VECTORS : PAYLOAD_VECTORS;
using Input = Segment<INPUT_VECTORS, SEND_UNROLL>;
// int8 needs the peak of a whole row, so there a warp takes all of a row's segments in turn.
constexpr u32 RUN = QUANTIZE == TO_INT8 ? Input::PER_ROW : 1;

// One segment of one token, with the token's pairs across the lanes.
struct Item {
  int token, segment;
  Choice choice;
  u32 weight_bits;
  Input input;

  DEVICE void load(const DispatchInput& in, u32 item) {
    token = item / Input::PER_ROW, segment = item % Input::PER_ROW;
    if (token >= in.tokens) return;
    input.load(in.x + u64(token) * INPUT_VECTORS, segment);
    choice.load(in, token, lane_id());
    if (in.weights && lane_id() < TOP_K)
      weight_bits = load_float_bits(in.weights, in.weight_type, token * TOP_K + lane_id());
  }

  DEVICE float weight(const DispatchInput& in) const {
    return in.weights && lane_id() < TOP_K ? float_of_bits(weight_bits, in.weight_type) : 1.f;
  }
};

// Every rank gets the token's ids, so that none is left with an earlier round's. The token's
// segments divide that work.
DEVICE void put_pairs(const CommContext& comm, const Item& item, float weight,
                      const Destination& to, u32 ranks) {
  if (lane_id() >= PAIRS) return;
  const u32 slot = comm.rank * MAX_TOKENS + item.token, pair = slot * PAIRS + lane_id();
  for (int rank = item.segment; rank < WORLD; rank += Input::PER_ROW) {
    const bool here = to.rank == rank;
    comm.region<int>(rank, IDS_OFFSET)[pair] = !here ? -1 : EXPERT_LAYOUT ? to.local : to.expert;
    comm.region<float>(rank, WEIGHTS_OFFSET)[pair] = here ? weight : 0.f;
    // The caller may write over the ids that it is shown, so combine reads its rows from here.
    if (!EXPERT_LAYOUT)
      comm.region<int>(rank, POSITIONS_OFFSET)[pair] = !lane_id() && ranks >> rank & 1 ? slot : -1;
  }
}

DEVICE void remember(const CommContext& comm, const DispatchInput& in, const Item& item,
                     float weight, const Destination& to, u32 ranks) {
  const u32 served = __ballot_sync(ALL_LANES, to.rank >= 0);
  if (to.token_active) ranks |= Route::ACTIVE;
  if (lane_id() == 0) comm.sent->routes[item.token] = {served, ranks};
  if (lane_id() < PAIRS) comm.sent->weights[item.token][lane_id()] = weight;
  if (lane_id() < TOP_K && to.rank >= 0) {
    atomicAdd(comm.expert_load + to.expert, 1ull);
    if (in.layer_load) atomicAdd(in.layer_load + to.expert, 1ull);
  }
  if (to.bad) comm.state->bad_id.note(item.choice.id, item.token, lane_id());
}

DEVICE void plan_waves(const CommContext& comm, const Item& item, const Destination& to, int wave) {
  u64 waves = 0;
#pragma unroll
  for (int rank = 0; rank < WORLD; ++rank) {
    const bool leaves = to.rank == rank && rank != comm.rank;
    waves |= u64(u8(__reduce_min_sync(ALL_LANES, leaves ? wave : 255))) << 8 * rank;
  }
  if (lane_id() == 0) comm.sent->waves[item.token] = waves;
}

DEVICE void put_row(const CommContext& comm, const DispatchInput& in, const Item& item, u32 ranks,
                    float peak) {
  const u64 slot = comm.rank * MAX_TOKENS + item.token;
#if JIT_QUANTIZE
  const QuantizedSegment<QUANTIZE, SEND_UNROLL> quantized(item.input, peak);
#endif
  while (ranks) {
    const int rank = pop_lowest_bit(ranks);
    uint4* row = comm.region<uint4>(rank, ROWS_OFFSET) + slot * PAYLOAD_VECTORS;
    float* scales = comm.region<float>(rank, SCALES_OFFSET) + slot * SCALES;
#if JIT_QUANTIZE
    quantized.store(row, scales, item.segment);
#else
    item.input.store(row, item.segment);
    for (int i = item.segment * 32 + lane_id(); i < SCALES; i += Input::PER_ROW * 32)
      scales[i] = in.scales[u64(item.token) * SCALES + i];
#endif
  }
}

DEVICE u32 items_to_send(const DispatchInput& in) { return in.tokens * (Input::PER_ROW / RUN); }

// The ranks in `skipped` get the pairs, but not the rows.
DEVICE void send_rows(const CommContext& comm, const DispatchInput& in, Epoch& epoch, u32 chunk,
                      u32 chunks, u32 skipped) {
  Items items(items_to_send(in), chunk, chunks);
  u32 number = items.current * RUN;
  Item item;
  item.load(in, number);  // in flight together with the epoch
  release_if_uncombined(comm, epoch);
  float peak = 0;
  while (items.left() && !epoch.failed) {
    const Destination to = locate(comm, in, item.choice, item.token, lane_id(), ALL_LANES);
    const u32 ranks = __reduce_or_sync(ALL_LANES, to.rank < 0 ? 0 : 1u << to.rank);
    if (QUANTIZE == TO_INT8 && item.segment == 0)
      peak = row_peak(in.x + u64(item.token) * INPUT_VECTORS);
    u32 now = ranks & ~skipped;
    if (EXPERT_LAYOUT && in.waves) {
      const int wave = wave_of(to.local, in.waves);
      now = __reduce_or_sync(ALL_LANES, to.rank >= 0 && wave < 0 ? 1u << to.rank : 0);
      if (item.segment == 0) plan_waves(comm, item, to, wave);
    }
    put_row(comm, in, item, now | in.keeps_own << comm.rank, peak);
    const float weight = item.weight(in);
    put_pairs(comm, item, weight, to, ranks);
    if (item.segment == Input::PER_ROW - 1) remember(comm, in, item, weight, to, ranks);
    if (++number % RUN == 0) {
      items.take(comm.state->sending);
      number = items.current * RUN;
    }
    item.load(in, number);
  }
}

}  // namespace exchange
