// The gather warps. Hopper's TMA cannot gather rows, so they fetch GEMM 1's rows with cp.async.
// In GEMM 2 one of them loads rows by TMA, and one lists where the results go. An `Inbox` tells
// where rows come from and go to; see inbox.cuh.
#pragma once
#include "experts/sm90/producer.cuh"

constexpr u64 X_ROW_BYTES = HIDDEN * OPERAND_BYTES;
constexpr bool WHOLE_K_BLOCKS = HIDDEN % BLOCK_K == 0;

// In one pass each gather warp copies an atom of four rows, with eight lanes for a row.
constexpr u32 PASS_ROWS = 4 * GATHER_WARPS, PASSES = BLOCK_M / PASS_ROWS;
static_assert(PASS_ROWS % 8 == 0 && BLOCK_M % (8 * PASS_ROWS) == 0);

// A cp.async holds its address registers until it issues. Under the producers' register limit ptxas
// gives every copy the same pair, which serialises them. A condition that reads BATCH addresses at
// once, and is always true, forces them into separate registers. Decode tiles have only one pass.
constexpr u32 BATCH = !Consumer::NEEDS_SETMAXNREG || BOX_M == 16 ? 1 : SCALED ? 8 : 4;
// Then the registers are too few for every pass's slot, and each K block fetches them again.
constexpr bool KEEPS_SLOTS = BATCH < 8;

DEVICE bool all_are_addresses(const u8* const (&sources)[BATCH]) {
  u32 high = ~0u;
#pragma unroll
  for (const u8* source : sources) high &= u32(u64(source) >> 32);
  return BATCH == 1 || high != ~0u;
}

// Leaves the rows in the 128-byte swizzle, as TMA would.
template <class Inbox>
DEVICE void gather_tile(SharedStorage& s, const Params& p, PipelineState& pipe, const Inbox& inbox,
                        const Tile& tile, u32 gather_warp) {
  // Each lane looks up one of this warp's rows in every 8 passes, and shuffles hand them round.
  const typename Inbox::PairFinder find(inbox, tile);
  const u32 lane = lane_id_unhoisted();
  const u32 found_row = lane / 4 * PASS_ROWS + 4 * gather_warp + lane % 4;
  u32 found[PASSES / 8], slots[PASSES];
#pragma unroll
  for (u32 i = 0; i < PASSES / 8; ++i) found[i] = find(8 * PASS_ROWS * i + found_row).slot();
  const auto slot_of = [&](u32 i) {
    return __shfl_sync(ALL_LANES, found[i / 8], i % 8 * 4 + lane / 8);
  };
#pragma unroll
  for (u32 i = 0; i < PASSES * KEEPS_SLOTS; ++i) slots[i] = slot_of(i);
  const u32 my_row = 4 * gather_warp + lane / 8, my_byte = lane % 8 * 16;
  const u32 swizzled = my_row * 128 + (my_byte ^ my_row % 8 * 16), rows = warp_uniform(tile.rows);
  const u8* first_slot = inbox.rows();
  const float* my_weight_scales = weight_scales<Gemm1>(p, tile, gather_warp);

#pragma unroll 1
  for (u32 k_block = tile.k_begin; k_block < tile.k_end; ++k_block, pipe.advance()) {
    s.empty[pipe.stage].wait(pipe.parity ^ 1);
    const u32 byte = k_block * K_ATOMS * 128 + my_byte, target = pipe.rows(s, 0) + swizzled;
    const u8* column = first_slot + byte;
    asm("" : "+l"(column));  // or the compiler adds its two terms again for every row
    const u8* sources[BATCH];
    u32 end = rows;
#pragma unroll
    for (u32 i = 0; i < PASSES; ++i) {
      if (BATCH == 1 && i == 1 && rows <= PASS_ROWS) break;  // decode
      if (i % BATCH == 0) {
#pragma unroll
        for (u32 j = 0; j < BATCH; ++j)
          sources[j] = column + (KEEPS_SLOTS ? slots[i + j] : slot_of(i + j)) * X_ROW_BYTES;
        end = all_are_addresses(sources) ? rows : 0;
      }
      const u8* source = sources[i % BATCH];
#pragma unroll
      for (u32 atom = 0; atom < K_ATOMS; ++atom) {
        const bool in_bounds = WHOLE_K_BLOCKS || byte + 128 * atom < X_ROW_BYTES;
        cp_async_16(target + atom * pipe.atom_size + PASS_ROWS * 128 * i, source + 128 * atom,
                    PASS_ROWS * i + 4 * gather_warp < end, in_bounds);
      }
    }
    if constexpr (SCALED) {
      StageScales& target = s.scales[pipe.stage];
      const float* scales = inbox.scales() + k_block;
      if (!CHANNEL_SCALED && lane == 0)
        cp_async_4(target.weights + gather_warp, my_weight_scales + k_block);
#pragma unroll
      for (u32 i = 0; i < PASSES / 8; ++i) {
        const u32 row = 8 * PASS_ROWS * i + found_row;
        if (row < rows) cp_async_4(target.rows + row, scales + u64(found[i]) * Gemm1::K_BLOCKS);
      }
    }
    s.full[pipe.stage].cp_async_arrive_noinc();
  }
}

// By one warp: the addresses of the rows of this CTA's n-th GEMM 2 tile.
template <class Inbox>
DEVICE void list_targets(SharedStorage& s, const Inbox& inbox, const Tile& tile, u32 n) {
  const typename Inbox::PairFinder find(inbox, tile);
  typename Inbox::Pair pairs[BLOCK_M / 32];
  const u32 lane = lane_id_unhoisted();
#pragma unroll
  for (u32 i = 0; i < BLOCK_M / 32; ++i) pairs[i] = find(32 * i + lane);
  s.targets_empty[n % 2].wait(n / 2 % 2 ^ 1);
#pragma unroll
  for (u32 i = 0; i < BLOCK_M / 32; ++i)
    s.targets[n % 2][32 * i + lane] = u64(inbox.result_row(pairs[i]));
  s.targets_full[n % 2].arrive();  // each lane for its own rows, which racecheck can follow
}

template <class Inbox>
DEVICE void gather(SharedStorage& s, const TensorMaps& maps, const Params& p, const Inbox& inbox,
                   u32 gather_warp) {
  // All that the loop carries is warp-uniform, and so takes none of the producers' few registers.
  PipelineState pipe(nth_tile(s, 0));
  pipe.atom_size = warp_uniform(pipe.atom_size), pipe.stages = warp_uniform(pipe.stages);
  for (u32 n = 0, lists = 0;; ++n) {
    Tile tile = nth_tile(s, n);
    if (!warp_uniform(tile.rows)) return;
    tile.k_begin = warp_uniform(tile.k_begin), tile.k_end = warp_uniform(tile.k_end);
    // In GEMM 2 only warp 0 keeps pace with the ring and the queue, whose parities cannot tell one
    // lap from another.
    if (lists) named_barrier_sync<CONSUMERS + 2, 32 * GATHER_WARPS>();
    if (!warp_uniform(tile.in_gemm2)) {
      gather_tile(s, p, pipe, inbox, tile, gather_warp);
    } else {
      PipelineState ahead = pipe;
      pipe.skip(tile.k_end - tile.k_begin);
      if (gather_warp == 1) list_targets(s, inbox, tile, lists);
      if (gather_warp == 0 && (SCALED || elect_one_sync()))
        load_rows(s, p, maps.intermediate, tile, ahead);
      __syncwarp();
      ++lists;
    }
  }
}
