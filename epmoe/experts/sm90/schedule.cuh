// Numbers the tiles of both GEMMs, from the counts. A tile's number is its ticket.
//
// Every tile of the first GEMM comes before any of the second. Within a GEMM the experts come in
// order, and within an expert the tiles run down a band of row tiles before moving one column on.
#pragma once
#include "ptx.cuh"

enum Activation { swiglu, geglu, relu2, clamped_swiglu };

__host__ __device__ constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// The summed axis goes by in steps. A step fills one stage of shared memory with SLABS slabs, whose
// rows take 128 bytes each. In FP8 a step is one block of scales deep, and a tile is two wide.
constexpr u32 OPERAND_BYTES = FP8 ? 1 : 2, STEP_VALUES = SLABS * 128 / OPERAND_BYTES;
constexpr u32 WEIGHT_ROWS = FP8 ? 256 : 64 * PANELS * CONSUMERS;

template <bool IS_SECOND> struct Gemm {
  static constexpr bool SECOND = IS_SECOND;
  static constexpr bool GATED = !SECOND && ACTIVATION != relu2;
  static constexpr u32 WIDTH = SECOND ? HIDDEN : INNER;  // of the output
  static constexpr u32 STEPS = ceil_div(SECOND ? INNER : HIDDEN, STEP_VALUES);
  static constexpr u32 ASKED_SPLITS = SECOND ? SECOND_SPLITS : FIRST_SPLITS;
  static constexpr u32 SPLITS = ASKED_SPLITS < STEPS ? ASKED_SPLITS : STEPS;
  static constexpr u32 BLOCK_WIDTH = GATED ? WEIGHT_ROWS / 2 : WEIGHT_ROWS;
  static constexpr u32 COLUMNS = ceil_div(WIDTH, BLOCK_WIDTH * CLUSTER);
  static constexpr u32 TICKETS_PER_ROW_TILE = COLUMNS * SPLITS;
};
using First = Gemm<false>;
using Second = Gemm<true>;

// What one cluster computes at a time. Its blocks share the rows and divide the column.
struct alignas(16) Tile {
  u32 first_row;
  u32 top;       // the same row, counted from its expert's first
  u32 row_tile;  // among those of all experts
  u32 column;
  u32 first_step, end_step;
  u16 rows;  // 0 once the tickets have run out
  u16 expert;
  u8 tallest;  // the most boxes of rows that any tile of this launch loads
  u8 stages;   // how many of that size fit
  u8 split;
  u8 second : 1;
  u8 only_row_tile : 1;  // of its expert, so that no other tile reads these weights
};
static_assert(sizeof(Tile) == 32);

// Used by one whole warp, which looks at 32 experts at a time, one in each lane.
// `Counts` gives an expert's number of rows.
template <class Counts> class Schedule {
 public:
  u32 tallest;

  DEVICE Schedule(Counts counts, u32 experts, u32 capacity, u32 band)
      : counts(counts), experts(experts), capacity(capacity), band(band) {
    u32 boxes = 0;
    for (rewind();; advance()) {
      const u32 all = ceil_div(rows, BOX_ROWS);
      boxes = max(boxes, row_tiles > 1 ? ceil_div(all, row_tiles) : all);
      if (base + 32 >= experts) break;
    }
    tallest = __reduce_max_sync(ALL_LANES, boxes);
    all_row_tiles = end_row_tile;
  }

  DEVICE u32 tickets() const {
    return all_row_tiles * (First::TICKETS_PER_ROW_TILE + Second::TICKETS_PER_ROW_TILE);
  }

  DEVICE Tile tile(u32 ticket) {
    const u32 first_tickets = all_row_tiles * First::TICKETS_PER_ROW_TILE;
    if (ticket < first_tickets) return find<First>(ticket);
    return ticket < tickets() ? find<Second>(ticket - first_tickets) : Tile{};
  }

 private:
  Counts counts;
  u32 experts, capacity, band, all_row_tiles;
  u32 base;                                              // the expert of lane 0
  u32 rows, row_tiles;                                   // of this lane's expert
  u32 first_row, end_row, first_row_tile, end_row_tile;  // of all 32

  static DEVICE u32 of_lane(u32 value, u32 lane) { return __shfl_sync(ALL_LANES, value, lane); }
  static DEVICE u32 sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }

  // Inclusive, and never above the limit. It is slow, so a decode step does without.
  static DEVICE u32 prefix_sum(u32 value, u32 limit) {
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u32 lower = __shfl_up_sync(ALL_LANES, value, distance);
      if (threadIdx.x % 32 >= distance) value = min(value + lower, limit);
    }
    return value;
  }

  DEVICE void look_at(u32 first_expert, u32 rows_before, u32 row_tiles_before) {
    base = first_expert, first_row = rows_before, first_row_tile = row_tiles_before;
    const u32 lane = threadIdx.x % 32, room = capacity - rows_before;
    rows = min(u32(base + lane < experts ? max(counts(base + lane), 0) : 0), room);
    // No count may lead outside the rows. The first test says that the sum may have wrapped.
    if (__any_sync(ALL_LANES, rows >> 27) || sum(rows) > room) {
      const u32 end = prefix_sum(rows, room), previous_end = __shfl_up_sync(ALL_LANES, end, 1);
      rows = end - (lane ? previous_end : 0);
    }
    row_tiles = ceil_div(rows, TILE_ROWS);
    end_row = first_row + sum(rows), end_row_tile = first_row_tile + sum(row_tiles);
  }

  DEVICE void rewind() { look_at(0, 0, 0); }
  DEVICE void advance() { look_at(base + 32, end_row, end_row_tile); }

  template <class G> DEVICE Tile find(u32 ticket) {
    const u32 position = ticket / G::TICKETS_PER_ROW_TILE, me = threadIdx.x % 32;
    if (position < first_row_tile) rewind();
    while (position >= end_row_tile) advance();
    const u32 end = first_row_tile + (__any_sync(ALL_LANES, row_tiles > 1)
                                          ? prefix_sum(row_tiles, capacity)
                                          : __popc(__ballot_sync(ALL_LANES, row_tiles) << 31 - me));
    const u32 lane = __popc(__ballot_sync(ALL_LANES, end <= position));
    const u32 count = of_lane(rows, lane), height = of_lane(row_tiles, lane);
    const u32 top_row_tile = of_lane(end, lane) - height;

    const u32 index = ticket / G::SPLITS - top_row_tile * G::COLUMNS, split = ticket % G::SPLITS;
    Tile tile = {.first_row = first_row + sum(me < lane ? rows : 0),
                 .row_tile = top_row_tile,
                 .column = index,
                 .first_step = split * G::STEPS / G::SPLITS,
                 .end_step = (split + 1) * G::STEPS / G::SPLITS,
                 .rows = u16(count),
                 .expert = u16(base + lane),
                 .split = u8(split),
                 .second = G::SECOND,
                 .only_row_tile = height == 1};
    if (height == 1) return tile;  // a decode step has no time for the divisions below

    const u32 full_band = min(band, height);
    const u32 band_top = index / (full_band * G::COLUMNS) * full_band;
    const u32 band_height = min(full_band, height - band_top);
    const u32 in_band = index - band_top * G::COLUMNS;
    const u32 row_tile = band_top + in_band % band_height;
    tile.row_tile += row_tile;
    tile.column = in_band / band_height;

    // An expert's rows are shared out evenly, so that no tile is a sliver.
    constexpr u32 UNIT = FP8 ? BOX_ROWS : 16;
    const u32 units = ceil_div(count, UNIT), each = units / height, spare = units % height;
    tile.top = (row_tile * each + min(row_tile, spare)) * UNIT;
    tile.first_row += tile.top;
    tile.rows = min((each + (row_tile < spare)) * UNIT, count - tile.top);
    return tile;
  }
};
