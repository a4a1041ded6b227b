// The tile scheduler: from a tile index to a tile, using the experts' row counts.
//
// Within a GEMM the experts come in order, and within an expert the tiles run down `group_m` M
// blocks before they move one N block on. GEMM 1 starts with the tiles of `lead` M blocks, usually
// all of them. After that the GEMMs take turns, with an M block's worth of tiles each. `lead` is at
// least `group_m`, so a tile of GEMM 2 always comes after those that write its rows.
#pragma once
#include "experts/sm90/constants.cuh"

template <bool IS_SECOND> struct Gemm {
  static constexpr bool SECOND = IS_SECOND;
  static constexpr bool GATED = !SECOND && ACTIVATION != relu2;
  static constexpr bool HAS_BIAS = SECOND ? GEMM2_HAS_BIAS : GEMM1_HAS_BIAS;
  static constexpr u32 WIDTH = SECOND ? HIDDEN : INTERMEDIATE;  // output channels
  static constexpr u32 CTA_WIDTH = GATED ? BLOCK_N / 2 : BLOCK_N;
  static constexpr u32 N_BLOCKS = ceil_div(WIDTH, CTA_WIDTH * CLUSTER);
  static constexpr u32 K_BLOCKS = ceil_div(SECOND ? INTERMEDIATE : HIDDEN, BLOCK_K);
  static constexpr u32 ASKED_SPLITS = SECOND ? GEMM2_SPLIT_K : GEMM1_SPLIT_K;
  static constexpr u32 SPLITS = ASKED_SPLITS < K_BLOCKS ? ASKED_SPLITS : K_BLOCKS;
  static constexpr u32 TILES_PER_M_BLOCK = N_BLOCKS * SPLITS;
};
using Gemm1 = Gemm<false>;
using Gemm2 = Gemm<true>;

// What one cluster computes at a time. Its CTAs share the rows and divide the N block.
struct alignas(16) Tile {
  u32 first_row;      // among the rows of all experts
  u32 row_in_expert;  // the same row, counted from its expert's first
  u32 m_block;        // among those of all experts
  u32 n_block;
  u32 k_begin, k_end;  // K blocks
  u16 rows;            // 0 once the tiles have run out; `m_block` is then their number
  u16 expert;
  u8 max_boxes;  // the most TMA boxes of rows in any tile of this launch, which sizes a stage
  u8 stages;     // how many stages of that size fit
  u8 split;
  u8 in_gemm2 : 1;
  u8 only_m_block : 1;  // of its expert, so no other tile reads these weights
};
static_assert(sizeof(Tile) == 32);

// Used by one whole warp, which holds 32 experts at a time, one in each lane.
// `Counts` gives an expert's number of rows.
template <class Counts> class TileScheduler {
 public:
  u32 max_boxes;

  DEVICE TileScheduler(Counts counts, u32 experts, u32 capacity, u32 group_m)
      : counts(counts), experts(experts), capacity(capacity), group_m(group_m) {
    u32 boxes = 0;
    for (rewind();; advance()) {
      const u32 all = ceil_div(rows, BOX_M);
      boxes = max(boxes, m_blocks > 1 ? ceil_div(all, m_blocks) : all);
      if (base + 32 >= experts) break;
    }
    max_boxes = __reduce_max_sync(ALL_LANES, boxes);
    all_m_blocks = end_m_block;
  }

  DEVICE Tile tile(u32 index, u32 lead) {
    constexpr u32 FIRST = Gemm1::TILES_PER_M_BLOCK, SECOND = Gemm2::TILES_PER_M_BLOCK;
    const u32 all_tiles = all_m_blocks * (FIRST + SECOND);
    if (index >= all_tiles) return {.m_block = all_tiles};
    lead = min(lead, all_m_blocks);
    bool second = index >= lead * FIRST;
    if (second) {
      const u32 past = index - lead * FIRST, turns = all_m_blocks - lead;
      const u32 turn = min(past / (FIRST + SECOND), turns);
      second = turn == turns || past - turn * (FIRST + SECOND) < SECOND;
      index = second ? past - turn * FIRST : index - (turn + 1) * SECOND;
    }
    return second ? find<Gemm2>(index) : find<Gemm1>(index);
  }

 private:
  Counts counts;
  u32 experts, capacity, group_m, all_m_blocks;
  u32 base;                                            // the expert of lane 0
  u32 rows, m_blocks;                                  // of this lane's expert
  u32 first_row, end_row, first_m_block, end_m_block;  // of all 32

  static DEVICE u32 of_lane(u32 value, u32 lane) { return __shfl_sync(ALL_LANES, value, lane); }
  static DEVICE u32 sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }

  // Inclusive, and saturating at `limit`. Its five dependent shuffles are kept off the decode path.
  static DEVICE u32 prefix_sum(u32 value, u32 limit) {
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u32 lower = __shfl_up_sync(ALL_LANES, value, distance);
      if (threadIdx.x % 32 >= distance) value = min(value + lower, limit);
    }
    return value;
  }

  DEVICE void load_experts(u32 first_expert, u32 rows_before, u32 m_blocks_before) {
    base = first_expert, first_row = rows_before, first_m_block = m_blocks_before;
    const u32 lane = threadIdx.x % 32, room = capacity - rows_before;
    rows = min(u32(base + lane < experts ? max(counts(base + lane), 0) : 0), room);
    // Counts are cut off at the capacity. From 2^27 rows in a lane on, the sum may have wrapped.
    if (__any_sync(ALL_LANES, rows >> 27) || sum(rows) > room) {
      const u32 end = prefix_sum(rows, room), previous_end = __shfl_up_sync(ALL_LANES, end, 1);
      rows = end - (lane ? previous_end : 0);
    }
    m_blocks = ceil_div(rows, BLOCK_M);
    end_row = first_row + sum(rows), end_m_block = first_m_block + sum(m_blocks);
  }

  DEVICE void rewind() { load_experts(0, 0, 0); }
  DEVICE void advance() { load_experts(base + 32, end_row, end_m_block); }

  template <class G> DEVICE Tile find(u32 index) {
    const u32 position = index / G::TILES_PER_M_BLOCK, me = threadIdx.x % 32;
    if (position < first_m_block) rewind();
    while (position >= end_m_block) advance();
    const u32 end = first_m_block + (__any_sync(ALL_LANES, m_blocks > 1)
                                         ? prefix_sum(m_blocks, capacity)
                                         : __popc(__ballot_sync(ALL_LANES, m_blocks) << 31 - me));
    const u32 lane = __popc(__ballot_sync(ALL_LANES, end <= position));  // holds the tile's expert
    const u32 count = of_lane(rows, lane), height = of_lane(m_blocks, lane);
    const u32 top_m_block = of_lane(end, lane) - height;

    const u32 in_expert = index / G::SPLITS - top_m_block * G::N_BLOCKS, split = index % G::SPLITS;
    Tile tile = {.first_row = first_row + sum(me < lane ? rows : 0),
                 .m_block = top_m_block,
                 .n_block = in_expert,
                 .k_begin = split * G::K_BLOCKS / G::SPLITS,
                 .k_end = (split + 1) * G::K_BLOCKS / G::SPLITS,
                 .rows = u16(count),
                 .expert = u16(base + lane),
                 .split = u8(split),
                 .in_gemm2 = G::SECOND,
                 .only_m_block = height == 1};
    if (height == 1) return tile;  // decode is spared the integer divisions below

    const u32 full_group = min(group_m, height);
    const u32 group_top = in_expert / (full_group * G::N_BLOCKS) * full_group;
    const u32 group_height = min(full_group, height - group_top);
    const u32 in_group = in_expert - group_top * G::N_BLOCKS;
    const u32 m_block = group_top + in_group % group_height;
    tile.m_block += m_block;
    tile.n_block = in_group / group_height;

    // An expert's rows are divided evenly: 260 rows make tiles of 144 and 116, not 256 and 4.
    constexpr u32 UNIT = TOKENS_ARE_A ? BOX_M : 16;
    const u32 units = ceil_div(count, UNIT), each = units / height, spare = units % height;
    tile.row_in_expert = (m_block * each + min(m_block, spare)) * UNIT;
    tile.first_row += tile.row_in_expert;
    tile.rows = min((each + (m_block < spare)) * UNIT, count - tile.row_in_expert);
    return tile;
  }
};
