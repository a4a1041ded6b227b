// The consumer where weights are wgmma's A operand and 16-bit tokens its B operand, whose width is
// any multiple of 16 up to 256. So a tile costs only what its rows need.
#pragma once
#include "experts/sm90/epilogue.cuh"

static_assert(!SCALED && !TOKENS_ARE_A && GATE_ROWS == 8);

constexpr u32 SLICES = BLOCK_N / (64 * CONSUMERS);  // of 64 weight rows, a wgmma each

// No stage brings scales for blocks of weights.
template <class G> DEVICE const float* weight_scales(const Params&, const Tile&, u32) {
  return nullptr;
}

// `Loop` has `multiply<TOKENS>`, the OPERAND_REGISTERS that it holds, and the SUM_FACTOR by which
// its sums are too small. Up to its NARROW_TOKENS, widths go in steps of 8.
template <class Loop> class WeightsAsA {
  static constexpr u32 PRODUCERS = (2 + GATHER_WARPS) / 4;  // warpgroups
  static constexpr u32 EVEN_SHARE = 512 / (CONSUMERS + PRODUCERS) / 8 * 8;  // of 64 K registers

 public:
  static constexpr bool NEEDS_SETMAXNREG =
      SLICES * BLOCK_M / 2 + Loop::OPERAND_REGISTERS + 32 > EVEN_SHARE;
  static constexpr u32 PRODUCER_REGISTERS = 32;
  static constexpr u32 REGISTERS =
      EVEN_SHARE + (EVEN_SHARE - PRODUCER_REGISTERS) * PRODUCERS / CONSUMERS / 8 * 8;

  DEVICE WeightsAsA(SharedStorage& s, u32 warpgroup)
      : warpgroup(warpgroup),
        writer(smem_address(s.staging) + warpgroup * 2 * EPILOGUE_BYTES, warpgroup) {}

  // `gathered` says that the rows came by cp.async, and so through the generic proxy.
  DEVICE void mainloop(SharedStorage& s, PipelineState& pipe, u32 rows, u32 k_blocks,
                       bool gathered) {
    choose_width<16, BLOCK_M>(s, pipe, rows, k_blocks, gathered);
#pragma unroll
    for (Accumulator& acc : accumulators) fence_accumulator(acc);
  }

  template <class G>
  DEVICE void epilogue(const Params& p, const Tile& tile, const OutputRows<G>& output) {
    const u32 first = ((tile.n_block * CLUSTER + cta_rank()) * CONSUMERS + warpgroup) * SLICES;
#pragma unroll
    for (u32 i = 0; i < SLICES; ++i) store_slice(p, tile, output, accumulators[i], first + i);
  }

 private:
  u32 warpgroup;
  Writer writer;
  Accumulator accumulators[SLICES] = {};

  template <class G>
  DEVICE void store_slice(const Params& p, const Tile& tile, const OutputRows<G>& output,
                          const Accumulator& acc, u32 slice) {
    const u32 channel = slice * (G::CTA_WIDTH / CONSUMERS / SLICES);
    if constexpr (G::SPLITS == 1) {
      const auto own = [&](u32 j) { return fragment_of(acc, j); };
      writer.write<G>(own, p, tile, channel, Loop::SUM_FACTOR, output);
    } else {
      // An M block's two GEMMs never run together, so they share their slots.
      const u64 slot = u64(tile.m_block) * N_SLICES + slice;
      u32* arrivals = p.counters + SCHEDULER_WORDS + p.max_m_blocks + slot;
      const u32 slot_size = max(GEMM1_SPLIT_K, GEMM2_SPLIT_K) * BLOCK_M * 16;
      const SplitKPartials<G::SPLITS> partials = {p.partials + slot * slot_size, arrivals};
      if (!partials.deposit(acc, tile, warpgroup)) return;
      const auto total = [&](u32 j) { return partials.total(j); };
      writer.write<G>(total, p, tile, channel, Loop::SUM_FACTOR, output);
    }
  }

  // A binary search, from LOW to HIGH, for the narrowest wgmma that covers the rows.
  template <int LOW, int HIGH>
  DEVICE void choose_width(SharedStorage& s, PipelineState& pipe, u32 rows, u32 k_blocks,
                           bool gathered) {
    constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
    if constexpr (LOW == HIGH && LOW % 16 == 0 && LOW <= Loop::NARROW_TOKENS) {
      if (rows <= LOW - 8) return choose_width<LOW - 8, LOW - 8>(s, pipe, rows, k_blocks, gathered);
    }
    if constexpr (LOW == HIGH) {
      Loop::template multiply<LOW>(accumulators, warpgroup, s, pipe, k_blocks, gathered);
    } else if (rows <= MIDDLE) {
      choose_width<LOW, MIDDLE>(s, pipe, rows, k_blocks, gathered);
    } else {
      choose_width<MIDDLE + 16, HIGH>(s, pipe, rows, k_blocks, gathered);
    }
  }
};
