// From one warpgroup's sums to rows in global memory: split-K, bias, activation, transposition.
#pragma once
#include "activation.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

// A thread's sums for 8 tokens: two tokens of one weight row, then of the row 8 further down.
DEVICE float4 piece_of(const Sums& sums, u32 j) {
  return {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
}

// One warpgroup's share of a tile whose sums are split, in global memory.
template <u32 SPLITS> struct Partials {
  static constexpr u32 PIECES = TILE_ROWS / 8;
  float4* pieces;
  u32* arrivals;

  DEVICE float4* at(u32 split, u32 j) const {
    return pieces + (split * PIECES + j) * 128 + threadIdx.x % 128;
  }

  // True for the last split to arrive, which leaves the counter at zero.
  DEVICE bool deposit(const Sums& sums, const Tile& tile, u32 group) const {
#pragma unroll
    for (u32 j = 0; j < PIECES; ++j) {
      if (j / 4 * 32 < tile.rows) __stcg(at(tile.split, j), piece_of(sums, j));
    }
    sync_warpgroup(group);
    bool last = false;
    if (threadIdx.x % 128 == 0) {
      __threadfence();
      last = atomicInc(arrivals, SPLITS - 1) == SPLITS - 1;
      __threadfence();
    }
    return any_in_warpgroup(group, last);
  }

  // In the order of the splits, whichever came last.
  DEVICE float4 total(u32 j) const {
    float4 sum = __ldcg(at(0, j));
#pragma unroll
    for (u32 split = 1; split < SPLITS; ++split) {
      const float4 part = __ldcg(at(split, j));
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }
};

// Writes a warpgroup's results. Chunks alternate between two buffers, so each needs one barrier.
class Writer {
 public:
  DEVICE Writer(u32 buffers, u32 group) : buffers(buffers), group(group) {}

  template <class G, class Pieces>
  DEVICE void write(Pieces pieces, const Tile& tile, u32 first_channel, const Value* biases,
                    const Results<G>& results) {
    // A gated GEMM's weights arrive as 8 gate rows, their 8 up rows, and so on, which puts both
    // halves of a channel in one thread.
    constexpr u32 VECTORS = G::GATED ? 4 : 8;  // of 16 bytes, in a row of results
    constexpr u32 ROWS_PER_STORE = G::GATED ? 32 : 16;
    constexpr bool BIASED = G::SECOND ? SECOND_BIASED : FIRST_BIASED;
    const u32 thread = threadIdx.x % 128, warp = thread / 32, lane = thread % 32;

    float bias[2] = {};
    if constexpr (BIASED) {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 channel = first_channel + 8 * (G::GATED ? warp : 2 * warp + half) + lane / 4;
        const u64 row = G::GATED ? 2 * tile.expert + half : tile.expert;
        if (channel < G::WIDTH) bias[half] = to_float(biases[row * G::WIDTH + channel]);
      }
    }
    // Swizzled, so that neither side has bank conflicts.
    const auto place = [](u32 row, u32 vector) {
      return 16 * (row * VECTORS + (vector ^ row * VECTORS / 8 % VECTORS));
    };
    const u32 store_at = G::GATED ? place(lane, warp)
                                  : place(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    const u32 my_row = thread / VECTORS, my_channel = first_channel + thread % VECTORS * 8;
    const u32 load_at = place(my_row, thread % VECTORS);
    const u32 my_end = my_channel < G::WIDTH ? tile.rows : 0;

#pragma unroll
    for (u32 top = 0; top < TILE_ROWS; top += CHUNK_ROWS) {
      if (top >= tile.rows) break;
      const u32 buffer = buffers + (turn ^= CHUNK_BYTES);
      constexpr u32 STORES = CHUNK_ROWS / ROWS_PER_STORE;
#pragma unroll
      for (u32 i = 0; i < STORES; ++i) {
        if (top + i * ROWS_PER_STORE >= tile.rows) break;
        u32 matrices[4];
#pragma unroll
        for (u32 j = 0; j < ROWS_PER_STORE / 8; ++j) {
          float4 v = pieces((top + i * ROWS_PER_STORE) / 8 + j);
          if constexpr (BIASED) v = {v.x + bias[0], v.y + bias[0], v.z + bias[1], v.w + bias[1]};
          if constexpr (G::GATED) {
            matrices[j] = pack_pair<Value>(activate(v.x, v.z), activate(v.y, v.w));
          } else {
            if constexpr (!G::SECOND) {
              v = {squared_relu(v.x), squared_relu(v.y), squared_relu(v.z), squared_relu(v.w)};
            }
            matrices[2 * j] = pack_pair<Value>(v.x, v.y);
            matrices[2 * j + 1] = pack_pair<Value>(v.z, v.w);
          }
        }
        store_transposed(buffer + 2048 * i + store_at, matrices);
      }
      sync_warpgroup(group);
      uint4 vectors[STORES];
#pragma unroll
      for (u32 i = 0; i < STORES; ++i) vectors[i] = load_shared(buffer + 2048 * i + load_at);
#pragma unroll
      for (u32 i = 0; i < STORES; ++i) {
        const u32 row = top + i * ROWS_PER_STORE + my_row;
        if (row < my_end) {
          store_streaming(reinterpret_cast<uint4*>(results.row(row)) + my_channel / 8, vectors[i]);
        }
      }
    }
  }

 private:
  u32 buffers, group, turn = 0;
};
