// The consumer for FP8 weights with a scale for each 128 x 128 block. A warpgroup multiplies 64
// tokens by two such blocks in each stage, and promotes each product to fp32 with its scales.
// Weights that have a scale for each row instead get it in the epilogue.
//
// Tokens are wgmma's A operand here. So a thread needs only two tokens' scales in a stage, and four
// lanes hold all 128 activations that share a scale when the epilogue quantises them.
//
// In a tile of up to 64 rows each warpgroup multiplies them all by one of the blocks.
// A decode tile, of up to 16 rows, would spend 0.5 us on each stage multiplying padding. So there
// the weights are the A operand, and each warpgroup takes one block. The bits are the same.
#pragma once
#include "experts/sm90/activation.cuh"
#include "experts/sm90/intermediate_fp8.cuh"
#include "experts/sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

static_assert(SCALED && TOKENS_ARE_A && GATE_ROWS == 128 && Gemm1::SPLITS * Gemm2::SPLITS == 1);
static_assert(BLOCK_M == 64 * CONSUMERS && BLOCK_N == 256 && BLOCK_K == 128);

// The scales, along K, of one of the two blocks of a tile's weights.
template <class G> DEVICE const float* weight_scales(const Params& p, const Tile& tile, u32 half) {
  constexpr u32 HEIGHT = ceil_div(G::WIDTH, 128);
  const u32 n_block = tile.n_block * CLUSTER + cta_rank();
  const u64 matrix = G::GATED ? 2 * tile.expert + half : tile.expert;
  const u64 row = matrix * HEIGHT + min(G::GATED ? n_block : 2 * n_block + half, HEIGHT - 1);
  return scales_of<G>(p) + row * G::K_BLOCKS;
}

DEVICE float block_scale(const StageScales& scales, u32 block) {
  return CHANNEL_SCALED ? 1 : scales.weights[block];
}

// Two neighbouring values of a row, as they are stored.
template <class T> DEVICE void store_pair(u8* target, float low, float high) {
  if constexpr (same_type<T, u8>) {
    *reinterpret_cast<u16*>(target) = pack_e4m3x2(low, high);
  } else {
    *reinterpret_cast<float2*>(target) = {low, high};
  }
}

// By the LANES neighbouring lanes that hold one block of a row's activations.
template <u32 LANES>
DEVICE void store_scale(const Params& p, const Tile& tile, u32 row, u32 block, float scale) {
  if (threadIdx.x % LANES == 0 && row < tile.rows && block < Gemm2::K_BLOCKS)
    p.intermediate_scales[u64(block) * p.capacity + tile.first_row + row] = scale;
}

// One block of a decode tile's row, of which 16 neighbouring threads each have 8 channels.
template <class G>
DEVICE void store_8_channels(const Params& p, const Tile& tile, const OutputRows<G>& output,
                             const float (&values)[8], u32 block) {
  const u32 row = threadIdx.x / 16, channel = 128 * block + threadIdx.x % 16 * 8;
  const bool stores = row < tile.rows && channel < G::WIDTH;
  if constexpr (G::SECOND) {
    constexpr u32 VALUES = VECTOR_VALUES<Value>;
#pragma unroll
    for (u32 i = 0; i < 8 / VALUES; ++i) {
      float part[VALUES];
#pragma unroll
      for (u32 j = 0; j < VALUES; ++j) part[j] = values[i * VALUES + j];
      uint4* target = reinterpret_cast<uint4*>(output.row(row)) + channel / VALUES + i;
      st_global_no_allocate_v4(target, pack<Value>(part), stores);
    }
  } else {
    const EightCodes eight(values);
    store_scale<16>(p, tile, row, block, eight.scale);
    if (stores) *reinterpret_cast<uint2*>(output.row(row) + channel) = eight.codes;
  }
}

// Gives the channel of an accumulator's i-th value.
DEVICE auto channels_in(u32 block) {
  return [=](u32 i) { return 128 * block + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; };
}

constexpr u32 BLOCK_STEP = 128 * 128 / 16;  // from a descriptor of the first block to the second's

// What a warpgroup needs of one stage.
struct Operands {
  u32 tokens, weights;  // the low words of descriptors
  float factors[2][2];  // for each block, and each of the thread's two tokens

  // For the `half`-th 64 tokens. `gathered` rows came through the generic proxy.
  DEVICE void fetch(SharedStorage& s, const PipelineState& pipe, u32 half, bool gathered) {
    s.full[pipe.stage].wait(pipe.parity);
    if (gathered) fence_proxy_async_shared();
    weights = wgmma_descriptor(pipe.weights(s, 0));
    tokens = wgmma_descriptor(pipe.rows(s, 0) + half * 64 * 128);
    const StageScales& scales = s.scales[pipe.stage];
    const u32 token = 64 * half + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (u32 i = 0; i < 4; ++i)
      factors[i / 2][i % 2] = block_scale(scales, i / 2) * scales.rows[token + i % 2 * 8];
  }
};

class Consumer {
 public:
  // Two accumulators and a partial one, of 64 registers each, exceed an even share of the SM's.
  static constexpr bool NEEDS_SETMAXNREG = true;
  static constexpr u32 REGISTERS = 232, PRODUCER_REGISTERS = 40;

  DEVICE Consumer(SharedStorage& s, u32 warpgroup) : warpgroup(warpgroup), staging(s.staging) {}

  DEVICE void mainloop(SharedStorage& s, PipelineState& pipe, u32 rows, u32 k_blocks,
                       bool gathered) {
#pragma unroll
    for (u32 i = 0; i < 64; ++i) acc[0][i] = acc[1][i] = 0;
    if (is_decode(rows)) return decode_mainloop(s, pipe, k_blocks, gathered);
    if (rows <= 64) return short_mainloop(s, pipe, k_blocks, gathered);
    // While one warpgroup promotes, the other's wgmma runs. So that the tensor cores wait for
    // neither, the next stage is looked up while the second wgmma runs.
    AccumulatorN128 partial;
    Operands next;
    next.fetch(s, pipe, warpgroup, gathered);
#pragma unroll 1
    for (u32 left = k_blocks; left--;) {
      const u32 stage = pipe.stage;
      const Operands now = next;
      wgmma_fp8(partial, now.tokens, now.weights);
      wgmma_wait_all();
      promote(acc[0], partial, now.factors[0]);

      wgmma_fp8(partial, now.tokens, now.weights + BLOCK_STEP);
      pipe.advance();
      if (left) next.fetch(s, pipe, warpgroup, gathered);
      wgmma_wait_all();
      release_stage(s, stage);
      promote(acc[1], partial, now.factors[1]);
    }
  }

  template <class G>
  DEVICE void epilogue(const Params& p, const Tile& tile, const OutputRows<G>& output) {
    if (is_decode(warp_uniform(tile.rows))) return decode_epilogue(p, tile, output);
    if (warp_uniform(warp_top() >= tile.rows)) return;
    const u32 n_block = tile.n_block * CLUSTER + cta_rank();
    if constexpr (G::GATED) {
      finish_sums<G>(p, acc[0], 2 * tile.expert, channels_in(n_block));
      finish_sums<G>(p, acc[1], 2 * tile.expert + 1, channels_in(n_block));
#pragma unroll
      for (u32 i = 0; i < 64; ++i) acc[0][i] = activate(acc[0][i], acc[1][i]);
      quantize(p, tile, acc[0], n_block);
      store<u8>(output, tile, acc[0], n_block);
    } else {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const u32 block = 2 * n_block + half;
        finish_sums<G>(p, acc[half], tile.expert, channels_in(block));
        if constexpr (G::SECOND) {
          store<Value>(output, tile, acc[half], block);
        } else {
#pragma unroll
          for (float& value : acc[half]) value = squared_relu(value);
          quantize(p, tile, acc[half], block);
          store<u8>(output, tile, acc[half], block);
        }
      }
    }
  }

 private:
  u32 warpgroup;
  u8* staging;
  AccumulatorN128 acc[2];

  static DEVICE u32 lane() { return threadIdx.x % 32; }
  static DEVICE u32 warp_top() { return threadIdx.x / 32 * 16; }
  static DEVICE u32 token(u32 half) { return warp_top() + 8 * half + lane() / 4; }

  // Only in the tiling for few rows, so that the main loop for many keeps its code.
  static DEVICE bool is_decode(u32 rows) { return BOX_M == 16 && rows <= 16; }

  DEVICE void short_mainloop(SharedStorage& s, PipelineState& pipe, u32 k_blocks, bool gathered) {
    AccumulatorN128 partial;
    Operands next;
    next.fetch(s, pipe, 0, gathered);
#pragma unroll 1
    for (u32 left = k_blocks; left--;) {
      const u32 stage = pipe.stage;
      wgmma_fp8(partial, next.tokens, next.weights + warpgroup * BLOCK_STEP);
      const float factors[2] = {warpgroup ? next.factors[1][0] : next.factors[0][0],
                                warpgroup ? next.factors[1][1] : next.factors[0][1]};
      pipe.advance();
      wgmma_wait_all();
      release_stage(s, stage);
      promote(acc[0], partial, factors);
      if (left) next.fetch(s, pipe, 0, gathered);
    }
    hand_over();
  }

  // The second warpgroup's block goes to the first, which stores both as for any tile.
  // Swapping neighbours puts each total in the other register bank than its partial sum. The FFMAs
  // then take fewer register reads from the other warpgroup's wgmma.
  DEVICE void hand_over() {
    constexpr u32 VECTORS = STAGING_BYTES / 128 / 16;  // of each thread, at a time
    float4* own = reinterpret_cast<float4*>(staging) + threadIdx.x % 128;
#pragma unroll
    for (u32 first = 0; first < 16; first += VECTORS) {
      first_warpgroups_sync<CONSUMERS>();
#pragma unroll
      for (u32 i = 0; i < VECTORS; ++i) {
        const float* four = acc[0] + 4 * (first + i);
        if (warpgroup) own[128 * i] = {four[1], four[0], four[3], four[2]};
      }
      first_warpgroups_sync<CONSUMERS>();
#pragma unroll
      for (u32 i = 0; i < VECTORS; ++i) {
        const float4 v = own[128 * i];
        float* four = acc[1] + 4 * (first + i);
        four[1] = v.x, four[0] = v.y, four[3] = v.z, four[2] = v.w;
      }
    }
    first_warpgroups_sync<CONSUMERS>();
  }

  // The warpgroup's block is two slices of 64 weight rows. They end in acc[0][8 slice + i].
  DEVICE void decode_mainloop(SharedStorage& s, PipelineState& pipe, u32 k_blocks, bool gathered) {
    AccumulatorN16 partials[2];
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; ++k_block, pipe.advance()) {
      s.full[pipe.stage].wait(pipe.parity);
      if (gathered) fence_proxy_async_shared();
#pragma unroll
      for (u32 slice = 0; slice < 2; ++slice) {
        const u32 weights = pipe.weights(s, 0) + (2 * warpgroup + slice) * 64 * 128;
        wgmma_fp8(partials[slice], wgmma_descriptor(weights), wgmma_descriptor(pipe.rows(s, 0)));
      }
      const StageScales& scales = s.scales[pipe.stage];
      float factors[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
        factors[i] =
            block_scale(scales, warpgroup) * scales.rows[i / 2 * 8 + lane() % 4 * 2 + i % 2];
      wgmma_wait_all();
      release_stage(s, pipe.stage);
      fence_accumulator(partials[0]), fence_accumulator(partials[1]);
#pragma unroll
      for (u32 i = 0; i < 16; ++i)
        acc[0][i] += partials[i / 8][i % 8] * factors[i % 8 / 4 * 2 + i % 2];
    }
  }

  // Both blocks pass through shared memory, which transposes them and pairs gate with up.
  template <class G>
  DEVICE void decode_epilogue(const Params& p, const Tile& tile, const OutputRows<G>& output) {
    static_assert(STAGING_BYTES >= 2 * 16 * 128 * sizeof(float));
    // 8 channels, swizzled against bank conflicts.
    const auto fragment = [&](u32 half, u32 row, u32 j) {
      return reinterpret_cast<float*>(staging) + (16 * half + row) * 128 + (j ^ row % 8) * 8;
    };
    u32 thread = threadIdx.x;
    asm volatile("" : "+r"(thread));  // or the addresses are computed once for all tiles, and spill
    first_warpgroups_sync<CONSUMERS>();  // the previous tile has left the staging buffer
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
      const u32 row = i % 8 / 4 * 8 + thread % 4 * 2 + i % 2;
      const u32 j = i / 8 * 8 + thread / 32 % 4 * 2 + i / 2 % 2;
      fragment(warpgroup, row, j)[thread % 32 / 4] = acc[0][i];
    }
    first_warpgroups_sync<CONSUMERS>();
    const u32 n_block = tile.n_block * CLUSTER + cta_rank();
    float values[2][8];
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const auto* source = reinterpret_cast<float4*>(fragment(half, thread / 16, thread % 16));
      const float4 fours[2] = {source[0], source[1]};
      memcpy(values[half], fours, sizeof fours);
      const u32 matrix = G::GATED ? 2 * tile.expert + half : tile.expert;
      const u32 first = 128 * (G::GATED ? n_block : 2 * n_block + half) + lane() % 16 * 8;
      finish_sums<G>(p, values[half], matrix, [&](u32 i) { return first + i; });
    }
    first_warpgroups_sync<CONSUMERS>();  // the next tile may enter it
#pragma unroll
    for (u32 half = 0; half < (G::GATED ? 1 : 2); ++half) {
#pragma unroll
      for (u32 i = 0; i < 8 && !G::SECOND; ++i)
        values[half][i] = G::GATED ? activate(values[0][i], values[1][i])
                                   : squared_relu(values[half][i]);
      store_8_channels(p, tile, output, values[half], G::GATED ? n_block : 2 * n_block + half);
    }
  }

  static DEVICE void promote(AccumulatorN128& total, AccumulatorN128& partial,
                             const float (&factors)[2]) {
    fence_accumulator(partial);
    // A token at a time, so that the factor stays in the operand reuse cache: see `hand_over`.
#pragma unroll
    for (u32 j = 0; j < 64; ++j) {
      const u32 i = j % 32 / 2 * 4 + j / 32 * 2 + j % 2;
      asm volatile("fma.rn.f32 %0, %1, %2, %0;"
                   : "+f"(total[i])
                   : "f"(partial[i]), "f"(factors[j / 32]));
    }
    fence_accumulator(total);
  }

  template <class G, u32 N, class ChannelOf>
  static DEVICE void finish_sums(const Params& p, float (&values)[N], u64 matrix,
                                 ChannelOf channel_of) {
    const Value* biases = biases_of<G>(p) + matrix * G::WIDTH;
    const float* scales = scales_of<G>(p) + matrix * G::WIDTH;
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
      const u32 channel = channel_of(i);
      if (CHANNEL_SCALED && channel < G::WIDTH) values[i] = __fmul_rn(values[i], scales[channel]);
      if (G::HAS_BIAS && channel < G::WIDTH) values[i] += to_float(biases[channel]);
    }
  }

  static DEVICE void quantize(const Params& p, const Tile& tile, AccumulatorN128& values,
                              u32 block) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      float peak = LEAST_PEAK;
#pragma unroll
      for (u32 i = 0; i < 64; ++i)
        if (i / 2 % 2 == half) peak = max_nan(peak, fabsf(values[i]));
      const BlockScale<4> scaling(peak);
      store_scale<4>(p, tile, token(half), block, scaling.scale);
#pragma unroll
      for (u32 i = 0; i < 64; ++i)
        if (i / 2 % 2 == half) values[i] *= scaling.factor;
    }
  }

  // A warp's 16 rows leave through shared memory, 128 bytes of each at a time.
  template <class T, class G>
  DEVICE void store(const OutputRows<G>& output, const Tile& tile, const AccumulatorN128& values,
                    u32 block) const {
    constexpr u32 FRAGMENTS = 16 / sizeof(T);  // of 8 channels, in 128 bytes
    u8* buffer = staging + warp_top() * 128;
    // Neither the stores nor the loads after them have bank conflicts.
    const auto swizzled = [&](u32 row, u32 at) { return buffer + row * 128 + (at ^ row % 8 * 16); };
    u8* rows[4];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) rows[i] = output.row(warp_top() + 4 * i + lane() / 8);
#pragma unroll
    for (u32 part = 0; part < sizeof(T); ++part) {
      const float* pairs = values + 4 * FRAGMENTS * part;
#pragma unroll
      for (u32 i = 0; i < 2 * FRAGMENTS; i += sizeof(T) == 2 ? 4 : 1) {
        if constexpr (sizeof(T) == 2) {
          u32 matrices[4];
#pragma unroll
          for (u32 j = i; j < i + 4; ++j)
            matrices[j - i] = pack_pair<T>(pairs[2 * j], pairs[2 * j + 1]);
          stmatrix(smem_address(swizzled(lane() % 16, (i / 2 + lane() / 16) * 16)), matrices);
        } else {
          const u32 byte = (i / 2 * 8 + lane() % 4 * 2) * sizeof(T);
          store_pair<T>(swizzled(i % 2 * 8 + lane() / 4, byte), pairs[2 * i], pairs[2 * i + 1]);
        }
      }
      __syncwarp();
      const u32 byte = lane() % 8 * 16, offset = (block * sizeof(T) + part) * 128 + byte;
      uint4 vectors[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
        vectors[i] = ld_shared_v4(smem_address(swizzled(4 * i + lane() / 8, byte)));
      __syncwarp();
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const bool exists = warp_top() + 4 * i + lane() / 8 < tile.rows;
        st_global_no_allocate_v4(rows[i] + offset, vectors[i], exists && offset < output.ROW_BYTES);
      }
    }
  }
};
