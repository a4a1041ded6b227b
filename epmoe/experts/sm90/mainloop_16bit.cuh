// The main loop for bf16 and fp16 weights, which wgmma reads from shared memory.
#pragma once
#include "experts/sm90/weights_as_a.cuh"

struct PlainLoop {
  static constexpr u32 OPERAND_REGISTERS = 0;
  static constexpr int NARROW_TOKENS = 0;
  static constexpr float SUM_FACTOR = 1;

  template <int TOKENS>
  static DEVICE void multiply(Accumulator (&accumulators)[SLICES], u32 warpgroup, SharedStorage& s,
                              PipelineState& pipe, u32 k_blocks, bool gathered) {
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

using Consumer = WeightsAsA<PlainLoop>;
