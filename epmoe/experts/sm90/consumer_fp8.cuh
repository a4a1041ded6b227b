// A warpgroup that multiplies FP8: 64 tokens by two blocks of 128 weight rows.
//
// Tokens are the instruction's 64-row operand here. So a thread needs two tokens' scales in a step,
// and four lanes hold all 128 values that share a scale when the activation is quantised.
#pragma once
#include "activation.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

static_assert(SLABS == 1 && TILE_ROWS == 64 * CONSUMERS && First::SPLITS * Second::SPLITS == 1);

// Keeps a NaN, where fmaxf would drop it.
DEVICE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Two neighbouring values of a row, as they are stored.
template <class T> DEVICE void store_pair(u8* target, float low, float high) {
  if constexpr (same_type<T, u8>) {
    u16 codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    *reinterpret_cast<u16*>(target) = codes;
  } else if constexpr (same_type<T, float>) {
    *reinterpret_cast<float2*>(target) = {low, high};
  } else {
    *reinterpret_cast<u32*>(target) = pack_pair<T>(low, high);
  }
}

class Consumer {
 public:
  DEVICE Consumer(Shared& s, u32 group) : group(group), staging(s.staging) {}

  DEVICE void multiply(Shared& s, Ring& ring, u32 rows, u32 steps, bool) {
#pragma unroll
    for (u32 i = 0; i < 64; ++i) sums[0][i] = sums[1][i] = 0;
    if (64 * group >= rows) return skip(s, ring, steps);
    // While one warpgroup adds a product, the other's is multiplied. The loop is bound by power, so
    // it pays to keep every branch around it uniform: its addresses then need no vector unit.
    BlockSums product;
    uint4 tokens[4];  // in registers, as both blocks use them
    const auto load_tokens = [&] {
      s.full[ring.stage].wait(ring.parity);
      const u32 row = warp_top() + lane() % 16;
      const u32 first = ring.rows(s, 0) + row * 128 + (lane() / 16 ^ row % 8) * 16;
#pragma unroll
      for (u32 i = 0; i < 4; ++i) tokens[i] = load_matrices(first ^ 32 * i);
    };
    load_tokens();
#pragma unroll 1
    for (u32 left = steps; left--;) {
      const u32 stage = ring.stage, weights = wgmma_operand(ring.weights(s, 0));
      wgmma_fp8(product, tokens, weights);
      const StageScales& scales = s.scales[stage];
      float factors[2][2];
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
        factors[i / 2][i % 2] = scales.weights[i / 2] * scales.rows[token(i % 2)];
      wgmma_wait();
      add(sums[0], product, factors[0]);

      wgmma_fp8(product, tokens, weights + 128 * 128 / 16);
      ring.advance();
      wgmma_wait();
      release_stage(s, stage);
      if (left) load_tokens();
      add(sums[1], product, factors[1]);
    }
  }

  template <class G>
  DEVICE void finish(const Arguments& a, const Tile& tile, const Results<G>& results) {
    if (uniform(warp_top() >= tile.rows)) return;
    const u32 column = tile.column * CLUSTER + block_rank();
    if constexpr (G::GATED) {
      add_biases<G>(a, sums[0], 2 * tile.expert, column);
      add_biases<G>(a, sums[1], 2 * tile.expert + 1, column);
#pragma unroll
      for (u32 i = 0; i < 64; ++i) sums[0][i] = activate(sums[0][i], sums[1][i]);
      quantize(a, tile, sums[0], column);
      store<u8>(results, tile, sums[0], column);
    } else {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 block = 2 * column + half;
        add_biases<G>(a, sums[half], tile.expert, block);
        if constexpr (G::SECOND) {
          store<Value>(results, tile, sums[half], block);
        } else {
#pragma unroll
          for (float& value : sums[half]) value = squared_relu(value);
          quantize(a, tile, sums[half], block);
          store<u8>(results, tile, sums[half], block);
        }
      }
    }
  }

 private:
  u32 group;
  u8* staging;
  BlockSums sums[2];

  static DEVICE u32 lane() { return threadIdx.x % 32; }
  static DEVICE u32 warp_top() { return threadIdx.x / 32 * 16; }
  static DEVICE u32 token(u32 half) { return warp_top() + 8 * half + lane() / 4; }

  static DEVICE void add(BlockSums& total, BlockSums& product, const float (&factors)[2]) {
    pin(product);
#pragma unroll
    for (u32 i = 0; i < 64; ++i) total[i] += product[i] * factors[i / 2 % 2];
    pin(total);
  }

  static DEVICE void skip(Shared& s, Ring& ring, u32 steps) {
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
      s.full[ring.stage].wait(ring.parity);
      __syncwarp();
      release_stage(s, ring.stage);
    }
  }

  template <class G>
  static DEVICE void add_biases(const Arguments& a, BlockSums& values, u64 matrix, u32 block) {
    if constexpr (G::SECOND ? SECOND_BIASED : FIRST_BIASED) {
      const Value* biases = (G::SECOND ? a.second_bias : a.first_bias) + matrix * G::WIDTH;
#pragma unroll
      for (u32 i = 0; i < 64; ++i) {
        const u32 channel = 128 * block + i / 4 * 8 + lane() % 4 * 2 + i % 2;
        if (channel < G::WIDTH) values[i] += to_float(biases[channel]);
      }
    }
  }

  // Scales each token's values to FP8's range as dispatch does, and stores the scale.
  static DEVICE void quantize(const Arguments& a, const Tile& tile, BlockSums& values, u32 block) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      float peak = 1e-10f;
#pragma unroll
      for (u32 i = 0; i < 64; ++i)
        if (i / 2 % 2 == half) peak = larger(peak, fabsf(values[i]));
      peak = larger(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
      peak = larger(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
      const float factor = __fdividef(448.f, peak);
#pragma unroll
      for (u32 i = 0; i < 64; ++i)
        if (i / 2 % 2 == half) values[i] *= factor;
      if (lane() % 4 == 0 && token(half) < tile.rows && block < Second::STEPS)
        a.inner_scales[u64(block) * a.capacity + tile.first_row + token(half)] = peak * (1 / 448.f);
    }
  }

  // A warp's 16 rows leave through shared memory, 128 bytes of each at a time.
  template <class T, class G>
  DEVICE void store(const Results<G>& results, const Tile& tile, const BlockSums& values,
                    u32 block) const {
    constexpr u32 PIECES = 16 / sizeof(T);  // of 8 values
    u8* buffer = staging + warp_top() * 128;
    // Swizzled, so that neither side has bank conflicts.
    const auto place = [&](u32 row, u32 at) { return buffer + row * 128 + (at ^ row % 8 * 16); };
#pragma unroll
    for (u32 part = 0; part < sizeof(T); ++part) {
#pragma unroll
      for (u32 i = 0; i < 2 * PIECES; ++i) {
        const u32 at = 4 * PIECES * part + 2 * i, byte = (i / 2 * 8 + lane() % 4 * 2) * sizeof(T);
        store_pair<T>(place(i % 2 * 8 + lane() / 4, byte), values[at], values[at + 1]);
      }
      __syncwarp();
      const u32 byte = lane() % 8 * 16, offset = (block * sizeof(T) + part) * 128 + byte;
      uint4 vectors[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
        vectors[i] = load_shared(shared_address(place(4 * i + lane() / 8, byte)));
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 row = warp_top() + 4 * i + lane() / 8;
        if (row < tile.rows && offset < results.ROW_BYTES)
          store_streaming(reinterpret_cast<uint4*>(results.row(row) + offset), vectors[i]);
      }
      __syncwarp();
    }
  }
};
