// The compile-time constants of the experts' kernel. `Shape.constants` in shapes.py sets each JIT_.
//
// GEMM 1 is intermediate = activation(x * gate_up^T), and GEMM 2 is out = intermediate * down^T.
// In both, M counts an expert's token rows, N its weight rows, and K the summed axis.
#pragma once
#include "values.cuh"

enum Activation { swiglu, geglu, relu2, clamped_swiglu, situ };

// The problem.
using Value = JIT_VALUE;  // of the biases and of out
constexpr int HIDDEN = JIT_HIDDEN;
constexpr int INTERMEDIATE = JIT_INTERMEDIATE;
constexpr Activation ACTIVATION = JIT_ACTIVATION;
// Its parameters, or 0 for those that it does not have.
constexpr float ALPHA = JIT_ALPHA;
constexpr float BETA = JIT_BETA;
constexpr float LIMIT = JIT_LIMIT;
constexpr float UP_LIMIT = JIT_UP_LIMIT;
constexpr bool GEMM1_HAS_BIAS = JIT_GEMM1_HAS_BIAS;
constexpr bool GEMM2_HAS_BIAS = JIT_GEMM2_HAS_BIAS;
// In the fused layer: warps gather GEMM 1's rows, and GEMM 2's rows go to listed addresses.
constexpr bool GATHERED = JIT_GATHERED;

// The weight format, from its entry in formats.py.
#define MAINLOOP_HEADER JIT_MAINLOOP_HEADER               // defines `Consumer` and `weight_scales`
#define DECODER JIT_DECODER                               // of decoders.cuh, or void
constexpr u32 OPERAND_BYTES = JIT_OPERAND_BYTES;          // of a value in x and in intermediate
constexpr u32 WEIGHT_ATOM_BYTES = JIT_WEIGHT_ATOM_BYTES;  // of a weight row, for 128 bytes of x
// If not 0, weights and their scales lie in strips of 8 rows, as packing.py describes.
constexpr u32 SCALE_ATOM_BYTES = JIT_SCALE_ATOM_BYTES;  // of a row's scales, for 128 bytes of x
constexpr bool CHANNEL_SCALED = JIT_CHANNEL_SCALED;     // a weight row has one scale
constexpr u32 GATE_ROWS = JIT_GATE_ROWS;       // a tile alternates so many gate rows and up rows
constexpr bool SCALED = JIT_SCALED;            // each stage brings scales for its rows and weights
constexpr bool TOKENS_ARE_A = JIT_TOKENS_ARE_A;  // wgmma's 64-row operand; otherwise weights are

// The tiling.
constexpr u32 BLOCK_M = JIT_BLOCK_M;  // at most; a tile loads and multiplies only the rows it has
constexpr u32 BLOCK_N = JIT_BLOCK_N;  // weight rows of one CTA, gate and up together
constexpr u32 K_ATOMS = JIT_K_ATOMS;  // BLOCK_K, in swizzle atoms that are 128 bytes of x wide
constexpr u32 BLOCK_K = K_ATOMS * 128 / OPERAND_BYTES;
constexpr u32 BOX_M = JIT_BOX_M;                // rows of one TMA box
constexpr u32 CONSUMERS = JIT_CONSUMERS;        // math warpgroups
constexpr u32 GATHER_WARPS = JIT_GATHER_WARPS;  // producer warps beside the scheduler and weights
constexpr u32 CLUSTER = JIT_CLUSTER;            // CTAs along N, which multicast their rows
constexpr u32 MAX_STAGES = JIT_MAX_STAGES;      // shorter tiles get more stages, up to this
constexpr u32 LOOKAHEAD = JIT_LOOKAHEAD;  // K blocks before a tile's end, the next one is claimed
constexpr u32 PREFETCH_BYTES = JIT_PREFETCH_BYTES;  // of weights, into L2, by each CTA at its start
constexpr u32 GEMM1_SPLIT_K = JIT_GEMM1_SPLIT_K;
constexpr u32 GEMM2_SPLIT_K = JIT_GEMM2_SPLIT_K;

// Sizes that the host allocates by.
constexpr int SMEM_BYTES = JIT_SMEM_BYTES;
constexpr int SCHEDULER_WORDS = JIT_SCHEDULER_WORDS;  // at the start of `Params::counters`
constexpr int N_SLICES = JIT_N_SLICES;  // slices of 64 weight rows in the wider GEMM, for split-K
constexpr u32 SORTED_PAIRS = JIT_SORTED_PAIRS;  // the most that a gathering CTA sorts for itself
constexpr int CACHED_RUNS = JIT_CACHED_RUNS;  // (source, expert) counts that a gathering CTA caches
