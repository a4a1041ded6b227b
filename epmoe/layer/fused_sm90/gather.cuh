// Fetches the first GEMM's rows from the window, and tells the second where its rows go.
#pragma once
#include "../../experts/sm90/feed.cuh"
#include "inbox.cuh"

constexpr u64 ARRIVED_ROW_BYTES = HIDDEN * OPERAND_BYTES;
constexpr bool WHOLE_STEPS = HIDDEN % STEP_VALUES == 0;

// The gathering warps take four rows each in a turn.
constexpr u32 TURN_ROWS = 4 * GATHERERS, TURNS = TILE_ROWS / TURN_ROWS;
static_assert(TURN_ROWS % 8 == 0 && TILE_ROWS % (8 * TURN_ROWS) == 0);

// A copy holds its address register until it is issued, and the compiler would give all copies the
// same one. A condition on a whole batch of addresses, which is always true, keeps them apart.
constexpr u32 BATCH = PANELS > 1 ? 4 : 1;

DEVICE bool all_are_addresses(const u8* const (&sources)[BATCH]) {
  u32 high = ~0u;
#pragma unroll
  for (const u8* source : sources) high &= u32(u64(source) >> 32);
  return BATCH == 1 || high != ~0u;
}

// Eight lanes copy 128 bytes of a row, swizzled as a tensor copy would leave them.
DEVICE void gather_tile(Shared& s, const Arguments& a, Ring& ring, const Inbox& inbox,
                        const Tile& tile, u32 which) {
  const Link& link = inbox.link;
  const Finder find(inbox, tile);
  const u32 lane = lane_id(), found_row = lane / 4 * TURN_ROWS + 4 * which + lane % 4;
  u32 found[TURNS / 8], slots[TURNS];
#pragma unroll
  for (u32 i = 0; i < TURNS / 8; ++i) {
    const Pair pair = find(8 * TURN_ROWS * i + found_row);
    found[i] = pair.source * MAX_TOKENS + pair.number / PAIRS;
  }
#pragma unroll
  for (u32 i = 0; i < TURNS; ++i)
    slots[i] = __shfl_sync(ALL_LANES, found[i / 8], i % 8 * 4 + lane / 8);
  const u32 my_row = 4 * which + lane / 8, my_byte = lane % 8 * 16;
  const u32 place = my_row * 128 + (my_byte ^ my_row % 8 * 16), rows = uniform(tile.rows);
  const u8* first_slot = link.region<u8>(link.rank, ROWS_OFFSET);
  const float* weight_scales = a.first_scales + weight_scales_of<First>(tile, which);

#pragma unroll 1
  for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
    s.empty[ring.stage].wait(ring.parity ^ 1);
    const u32 byte = step * SLABS * 128 + my_byte, target = ring.rows(s, 0) + place;
    const u8* column = first_slot + byte;
    asm("" : "+l"(column));  // or the compiler adds its parts again for every row
    const u8* sources[BATCH];
    u32 end = rows;
#pragma unroll
    for (u32 i = 0; i < TURNS; ++i) {
      if (PANELS == 1 && i == 1 && rows <= TURN_ROWS) break;
      if (i % BATCH == 0) {
#pragma unroll
        for (u32 j = 0; j < BATCH; ++j) sources[j] = column + slots[i + j] * ARRIVED_ROW_BYTES;
        end = all_are_addresses(sources) ? rows : 0;
      }
      const u8* source = sources[i % BATCH];
#pragma unroll
      for (u32 slab = 0; slab < SLABS; ++slab) {
        const bool inside = WHOLE_STEPS || byte + 128 * slab < ARRIVED_ROW_BYTES;
        copy_vector(target + slab * ring.slab_size + TURN_ROWS * 128 * i, source + 128 * slab,
                    TURN_ROWS * i + 4 * which < end, inside);
      }
    }
    if constexpr (FP8) {
      StageScales& target = s.scales[ring.stage];
      const float* scales = link.region<float>(link.rank, SCALES_OFFSET) + step;
      if (lane == 0) copy_float(target.weights + which, weight_scales + step);
#pragma unroll
      for (u32 i = 0; i < TURNS / 8; ++i) {
        const u32 row = 8 * TURN_ROWS * i + found_row;
        if (row < rows) copy_float(target.rows + row, scales + u64(found[i]) * SCALES);
      }
    }
    s.full[ring.stage].arrive_after_copies();
  }
}

// By one warp: for each tile of the second GEMM, where its rows go.
DEVICE void list_targets(Shared& s, const Inbox& inbox, u32 first_tile) {
  for (u32 n = 0;; ++n) {
    const Tile tile = nth_tile(s, first_tile + n);
    if (!tile.rows) return;
    const Finder find(inbox, tile);
    Pair pairs[TILE_ROWS / 32];
#pragma unroll
    for (u32 i = 0; i < TILE_ROWS / 32; ++i) pairs[i] = find(32 * i + lane_id());
    s.list_unused[n % 2].wait(n / 2 % 2 ^ 1);
#pragma unroll
    for (u32 i = 0; i < TILE_ROWS / 32; ++i) {
      const Value* returns = inbox.link.region<Value>(pairs[i].source, RETURNS_OFFSET);
      s.lists[n % 2][32 * i + lane_id()] = u64(returns + u64(pairs[i].number) * HIDDEN);
    }
    s.listed[n % 2].arrive();  // each lane for its own rows, which racecheck can follow
  }
}

// A block's tiles of the first GEMM all come before those of the second.
DEVICE u32 gather(Shared& s, const Arguments& a, const Inbox& inbox, u32 which, Ring& ring) {
  u32 n = 0;
  for (Tile tile = nth_tile(s, 0); tile.rows && !tile.second; tile = nth_tile(s, ++n))
    gather_tile(s, a, ring, inbox, tile, which);
  if (which == 1) list_targets(s, inbox, n);
  if (which) finish_copies();
  return n;
}
