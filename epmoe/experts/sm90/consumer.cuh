// A warpgroup that multiplies 16-bit values. Weights are the instruction's 64-row operand and
// tokens its narrow or wide one, so a tile costs what its rows need, from 16 to 256.
#pragma once
#include "epilogue.cuh"

class Consumer {
 public:
  DEVICE Consumer(Shared& s, u32 group)
      : group(group), writer(shared_address(s.staging) + group * 2 * CHUNK_BYTES, group) {}

  DEVICE void multiply(Shared& s, Ring& ring, u32 rows, u32 steps, bool gathered) {
    multiply_rows<16, TILE_ROWS>(s, ring, rows, steps, gathered);
#pragma unroll
    for (Sums& panel : panels) pin(panel);
  }

  template <class G>
  DEVICE void finish(const Arguments& a, const Tile& tile, const Results<G>& results) {
    const u32 first_strip = ((tile.column * CLUSTER + block_rank()) * CONSUMERS + group) * PANELS;
#pragma unroll
    for (u32 i = 0; i < PANELS; ++i) finish_strip(a, tile, results, panels[i], first_strip + i);
  }

 private:
  u32 group;
  Writer writer;
  Sums panels[PANELS] = {};  // each of 64 weight rows

  template <class G>
  DEVICE void finish_strip(const Arguments& a, const Tile& tile, const Results<G>& results,
                           const Sums& sums, u32 strip) {
    const u32 channel = strip * (G::BLOCK_WIDTH / CONSUMERS / PANELS);
    const Value* biases = G::SECOND ? a.second_bias : a.first_bias;
    if constexpr (G::SPLITS == 1) {
      writer.write<G>([&](u32 j) { return piece_of(sums, j); }, tile, channel, biases, results);
    } else {
      // A row tile's two GEMMs never run together, so they share their slots.
      const u64 slot = u64(tile.row_tile) * STRIPS + strip;
      u32* arrivals = a.counters + TICKET_WORDS + a.max_row_tiles + slot;
      const u32 slot_size = max(FIRST_SPLITS, SECOND_SPLITS) * TILE_ROWS * 16;
      const Partials<G::SPLITS> partials = {a.partials + slot * slot_size, arrivals};
      if (!partials.deposit(sums, tile, group)) return;
      writer.write<G>([&](u32 j) { return partials.total(j); }, tile, channel, biases, results);
    }
  }

  // Finds the narrowest instruction, from LOW to HIGH, that covers the rows.
  template <int LOW, int HIGH>
  DEVICE void multiply_rows(Shared& s, Ring& ring, u32 rows, u32 steps, bool gathered) {
    constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
    if constexpr (LOW == HIGH) {
      multiply_steps<LOW>(s, ring, steps, gathered);
    } else if (rows <= MIDDLE) {
      multiply_rows<LOW, MIDDLE>(s, ring, rows, steps, gathered);
    } else {
      multiply_rows<MIDDLE + 16, HIGH>(s, ring, rows, steps, gathered);
    }
  }

  template <int N> DEVICE void multiply_steps(Shared& s, Ring& ring, u32 steps, bool gathered) {
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
      s.full[ring.stage].wait(ring.parity);
      if (gathered) fence_operands();
#pragma unroll
      for (u32 slab = 0; slab < SLABS; ++slab) {
#pragma unroll
        for (u32 i = 0; i < PANELS; ++i) {
          const u32 weights = ring.weights(s, slab) + (group * PANELS + i) * 64 * 128;
          wgmma<N>(panels[i], wgmma_operand(weights), wgmma_operand(ring.rows(s, slab)),
                   step || slab);
        }
      }
      wgmma_wait();
      release_stage(s, ring.stage);
    }
  }
};
