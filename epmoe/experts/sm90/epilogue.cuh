// The epilogue where weights are wgmma's A operand, so an accumulator is the output transposed:
// split-K, scales, bias, activation, and the transposition back through shared memory.
#pragma once
#include "experts/sm90/activation.cuh"
#include "experts/sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

// A thread's part of the j-th 8 tokens: two tokens of one weight row, then of the row 8 below.
DEVICE float4 fragment_of(const Accumulator& acc, u32 j) {
  return {acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]};
}

// One accumulator of each split of a tile, in global memory.
template <u32 SPLITS> struct SplitKPartials {
  static constexpr u32 FRAGMENTS = BLOCK_M / 8;
  float4* fragments;
  u32* arrivals;

  DEVICE float4* at(u32 split, u32 j) const {
    return fragments + (split * FRAGMENTS + j) * 128 + threadIdx.x % 128;
  }

  // True for the last split to arrive, which leaves the counter at zero.
  DEVICE bool deposit(const Accumulator& acc, const Tile& tile, u32 warpgroup) const {
#pragma unroll
    for (u32 j = 0; j < FRAGMENTS; ++j) {
      if (j / 4 * 32 < tile.rows) __stcg(at(tile.split, j), fragment_of(acc, j));
    }
    warpgroup_sync(warpgroup);
    bool last = false;
    if (threadIdx.x % 128 == 0) {
      __threadfence();
      last = atomicInc(arrivals, SPLITS - 1) == SPLITS - 1;
      __threadfence();
    }
    return warpgroup_sync_or(warpgroup, last);
  }

  // Adds in the order of the splits, so the bits do not depend on which one came last.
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

// Stores an accumulator, EPILOGUE_M rows at a time. Two buffers alternate, so each pass needs only
// one barrier.
class Writer {
 public:
  DEVICE Writer(u32 buffers, u32 warpgroup) : buffers(buffers), warpgroup(warpgroup) {}

  template <class G, class Fragments>
  DEVICE void write(Fragments fragments, const Params& p, const Tile& tile, u32 first_channel,
                    float sum_factor, const OutputRows<G>& output) {
    // A gated GEMM's weights arrive as 8 gate rows, their 8 up rows, and so on, which puts both
    // halves of a channel in one thread.
    constexpr u32 VECTORS = G::GATED ? 4 : 8;  // of 16 bytes, in an output row
    constexpr u32 ROWS_PER_STORE = G::GATED ? 32 : 16;
    const u32 thread = threadIdx.x % 128, warp = thread / 32, lane = thread % 32;

    float factor[2] = {sum_factor, sum_factor}, bias[2] = {};
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u32 channel = first_channel + 8 * (G::GATED ? warp : 2 * warp + half) + lane / 4;
      const u64 at = u64(G::GATED ? 2 * tile.expert + half : tile.expert) * G::WIDTH + channel;
      if (CHANNEL_SCALED && channel < G::WIDTH) factor[half] = scales_of<G>(p)[at];
      if (G::HAS_BIAS && channel < G::WIDTH) bias[half] = to_float(biases_of<G>(p)[at]);
    }
    const auto finished = [&](float sum, u32 half) {
      return G::HAS_BIAS ? fmaf(sum, factor[half], bias[half]) : sum * factor[half];
    };
    // Neither stmatrix nor the loads after it have bank conflicts.
    const auto swizzled = [](u32 row, u32 vector) {
      return 16 * (row * VECTORS + (vector ^ row * VECTORS / 8 % VECTORS));
    };
    const u32 store_at = G::GATED ? swizzled(lane, warp)
                                  : swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    const u32 my_row = thread / VECTORS, my_channel = first_channel + thread % VECTORS * 8;
    const u32 load_at = swizzled(my_row, thread % VECTORS);
    const u32 my_end = my_channel < G::WIDTH ? tile.rows : 0;

#pragma unroll
    for (u32 top = 0; top < BLOCK_M; top += EPILOGUE_M) {
      if (top >= tile.rows) break;
      const u32 buffer = buffers + (turn ^= EPILOGUE_BYTES);
      constexpr u32 STORES = EPILOGUE_M / ROWS_PER_STORE;
#pragma unroll
      for (u32 i = 0; i < STORES; ++i) {
        if (top + i * ROWS_PER_STORE >= tile.rows) break;
        u32 matrices[4];
#pragma unroll
        for (u32 j = 0; j < ROWS_PER_STORE / 8; ++j) {
          float4 v = fragments((top + i * ROWS_PER_STORE) / 8 + j);
          v = {finished(v.x, 0), finished(v.y, 0), finished(v.z, 1), finished(v.w, 1)};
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
        stmatrix_trans(buffer + 2048 * i + store_at, matrices);
      }
      warpgroup_sync(warpgroup);
      uint4 vectors[STORES];
      u8* rows[STORES];
#pragma unroll
      for (u32 i = 0; i < STORES; ++i) {
        rows[i] = output.row(top + i * ROWS_PER_STORE + my_row);
        vectors[i] = ld_shared_v4(buffer + 2048 * i + load_at);
      }
#pragma unroll
      for (u32 i = 0; i < STORES; ++i) {
        const bool stores = top + i * ROWS_PER_STORE + my_row < my_end;
        st_global_no_allocate_v4(rows[i] + my_channel * sizeof(Value), vectors[i], stores);
      }
    }
  }

 private:
  u32 buffers, warpgroup, turn = 0;
};
