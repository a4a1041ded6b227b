// The main loop for weights that are narrower than the 16-bit tokens. Each warp decodes its rows in
// registers, from which wgmma takes its A operand. As one step's wgmmas run, it decodes the next.
//
// No wgmma is in flight from one stage to the next. ptxas would reserve its fragments in the whole
// kernel, for each width of the loop, run out of registers and serialise every wgmma.
#pragma once
#include "experts/sm90/decoders.cuh"
#include "experts/sm90/weights_as_a.cuh"

template <class Decoder> struct DecodingLoop {
  static constexpr float SUM_FACTOR = Decoder::SUM_FACTOR;
  static constexpr u32 OPERAND_REGISTERS = 48;  // two steps' fragments, and what they come from
  static constexpr int NARROW_TOKENS = 48;

  // A step is so many groups of 32 weights along K, of one slice. Long ones have less overhead, but
  // beside large accumulators two of them do not fit. A stage has an even number of steps.
  template <int TOKENS> struct StepOf {
    static constexpr u32 GROUPS = TOKENS <= 64 && K_ATOMS * SLICES % 2 == 0 ? 2 : 1;
    static constexpr u32 PER_ATOM = 2 / GROUPS, PER_STAGE = K_ATOMS * SLICES * PER_ATOM;
    u32 atom, slice, group;

    DEVICE explicit StepOf(u32 n)
        : atom(n / PER_ATOM / SLICES), slice(n / PER_ATOM % SLICES), group(n % PER_ATOM) {}
  };

  template <int TOKENS>
  static DEVICE void multiply(Accumulator (&accumulators)[SLICES], u32 warpgroup, SharedStorage& s,
                              PipelineState& pipe, u32 k_blocks, bool gathered) {
    using Step = StepOf<TOKENS>;
    constexpr u32 STEP_GROUPS = Step::GROUPS, STEPS = Step::PER_STAGE;
    // Four consumers' widest tile has room for one step only. Three others run while it decodes.
    constexpr bool OVERLAPS = CONSUMERS < 4 || TOKENS < 128;
    // The warp's 16 rows in the first slice.
    const Decoder decoder(64 * SLICES * warpgroup + threadIdx.x / 32 % 4 * 16);
    typename Decoder::Atom stored;
    Fragment fragments[2][STEP_GROUPS][2];
    const auto load = [&](u32 n) {
      if (n == 0) s.full[pipe.stage].wait(pipe.parity);
      if (n == 0 && gathered) fence_proxy_async_shared();
      if (Step(n).group == 0) stored = decoder.load(s, pipe, Step(n).atom, Step(n).slice);
    };
    const auto decode = [&](u32 n) {
#pragma unroll
      for (u32 i = 0; i < STEP_GROUPS; ++i) {
        decoder.decode(stored, Step(n).group + i, fragments[n % 2][i]);
        fence_fragment(fragments[n % 2][i][0]), fence_fragment(fragments[n % 2][i][1]);
      }
    };
    load(0), decode(0);
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; ++k_block) {
      const u32 stage = pipe.stage;
#pragma unroll
      for (u32 n = 0; n < STEPS; ++n) {
        const Step step(n);
        const u64 tokens = wgmma_descriptor(pipe.rows(s, step.atom)) + 4 * step.group;
        if (n + 1 < STEPS) load(n + 1);
        wgmma_fence();
#pragma unroll
        for (u32 i = 0; i < 2 * STEP_GROUPS; ++i) {
          wgmma_16bit<Value, TOKENS>(accumulators[step.slice], fragments[n % 2][i / 2][i % 2],
                                     tokens + 2 * i, k_block || step.atom || step.group || i);
        }
        wgmma_commit();
        if (n || !OVERLAPS) wgmma_wait<OVERLAPS>();
        if (n + 1 < STEPS) decode(n + 1);
      }
      pipe.advance();
      if (k_block + 1 < k_blocks) load(0), decode(0);
      wgmma_wait_all();
      release_stage(s, stage);
    }
    // So the registers of the tokens that the tile lacks are free during the loop.
#pragma unroll
    for (u32 i = SLICES * TOKENS / 2; i < SLICES * BLOCK_M / 2; ++i)
      accumulators[i % SLICES][i / SLICES] = 0;
  }
};

using Consumer = WeightsAsA<DecodingLoop<DECODER>>;
