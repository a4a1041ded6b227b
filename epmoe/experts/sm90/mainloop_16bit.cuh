// The consumer for bf16 and fp16 weights. They are wgmma's A operand and the tokens its B operand,
// whose width is any multiple of 16 up to 256. So a tile costs only what its rows need.
#pragma once
#include "experts/sm90/epilogue.cuh"

static_assert(!SCALED && !TOKENS_ARE_A && GATE_ROWS == 8);

// These weights have no scales.
template <class G> DEVICE const float* weight_scales(const Params&, const Tile&, u32) {
  return nullptr;
}

class Consumer {
  static constexpr u32 SLICES = BLOCK_N / (64 * CONSUMERS);  // of 64 weight rows, a wgmma each

 public:
  // Two accumulators of 96 registers exceed an even share of the SM's 64 K registers.
  static constexpr bool NEEDS_SETMAXNREG = SLICES > 1;
  static constexpr u32 REGISTERS = 224, PRODUCER_REGISTERS = 32;

  DEVICE Consumer(SharedStorage& s, u32 warpgroup)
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
    const Value* biases = G::SECOND ? p.down_bias : p.gate_up_bias;
    if constexpr (G::SPLITS == 1) {
      writer.write<G>([&](u32 j) { return fragment_of(acc, j); }, tile, channel, biases, output);
    } else {
      // An M block's two GEMMs never run together, so they share their slots.
      const u64 slot = u64(tile.m_block) * N_SLICES + slice;
      u32* arrivals = p.counters + SCHEDULER_WORDS + p.max_m_blocks + slot;
      const u32 slot_size = max(GEMM1_SPLIT_K, GEMM2_SPLIT_K) * BLOCK_M * 16;
      const SplitKPartials<G::SPLITS> partials = {p.partials + slot * slot_size, arrivals};
      if (!partials.deposit(acc, tile, warpgroup)) return;
      writer.write<G>([&](u32 j) { return partials.total(j); }, tile, channel, biases, output);
    }
  }

  // A binary search, from LOW to HIGH, for the narrowest wgmma that covers the rows.
  template <int LOW, int HIGH>
  DEVICE void choose_width(SharedStorage& s, PipelineState& pipe, u32 rows, u32 k_blocks,
                           bool gathered) {
    constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
    if constexpr (LOW == HIGH) {
      multiply<LOW>(s, pipe, k_blocks, gathered);
    } else if (rows <= MIDDLE) {
      choose_width<LOW, MIDDLE>(s, pipe, rows, k_blocks, gathered);
    } else {
      choose_width<MIDDLE + 16, HIGH>(s, pipe, rows, k_blocks, gathered);
    }
  }

  template <int TOKENS>
  DEVICE void multiply(SharedStorage& s, PipelineState& pipe, u32 k_blocks, bool gathered) {
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; ++k_block, pipe.advance()) {
      s.full[pipe.stage].wait(pipe.parity);
      if (gathered) fence_proxy_async_shared();
#pragma unroll
      for (u32 atom = 0; atom < K_ATOMS; ++atom) {
#pragma unroll
        for (u32 i = 0; i < SLICES; ++i) {
          const u32 weights = pipe.weights(s, atom) + (warpgroup * SLICES + i) * 64 * 128;
          wgmma_16bit<Value, TOKENS>(accumulators[i], wgmma_descriptor(weights),
                                     wgmma_descriptor(pipe.rows(s, atom)), k_block || atom);
        }
      }
      wgmma_wait_all();
      release_stage(s, pipe.stage);
    }
  }
};
