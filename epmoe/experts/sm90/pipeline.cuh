// What a CTA's warps share: the kernel's parameters, shared memory and the pipeline's barriers.
// cta.cuh tells which warp arrives on which barrier.
#pragma once
#include "experts/sm90/scheduler.cuh"
#include "sm90/tma.cuh"
#include "warp.cuh"

struct TensorMaps {
  TensorMap x, gate_up, intermediate, down;
  TensorMap gate_up_scales, down_scales;  // of weights in strips
};

struct Params {
  const int* counts;  // rows of each expert; if null, every expert takes all the rows of x
  const u8* gate_up;
  const Value* gate_up_bias;
  const Value* down_bias;
  const float* x_scales;  // [row, K block]
  const float* gate_up_scales;
  const float* down_scales;
  u8* intermediate;
  float* intermediate_scales;  // [K block, row]
  u8* out;
  // SCHEDULER_WORDS, then the finished GEMM 1 tiles of each M block, then split-K arrivals. A
  // launch finds them at zero, and leaves them so.
  u32* counters;
  float4* partials;  // split-K's fp32 accumulators
  u32 experts, capacity, max_m_blocks, group_m;
  u32 lead;            // with GATHERED; see scheduler.cuh
  u32 one_block_each;  // with GATHERED: every expert is likely to get just one M block
};

template <class G> DEVICE const Value* biases_of(const Params& p) {
  return G::SECOND ? p.down_bias : p.gate_up_bias;
}

template <class G> DEVICE const float* scales_of(const Params& p) {
  return G::SECOND ? p.down_scales : p.gate_up_scales;
}

enum SchedulerWord { NEXT_TILE, ENDED_CTAS };

// The arrivals on `full` that bring a stage's rows: each gathering thread, or else TMA's issuer and
// the 32 lanes that copy scales.
constexpr u32 ROW_ARRIVALS = GATHERED ? 32 * GATHER_WARPS : SCALED ? 33 : 1;

// The epilogue transposes through two buffers for each consumer, of EPILOGUE_M rows of 128 bytes.
constexpr u32 EPILOGUE_M = TOKENS_ARE_A || CONSUMERS > 2 ? 32 : 64;
constexpr u32 EPILOGUE_BYTES = EPILOGUE_M * 128, STAGING_BYTES = CONSUMERS * 2 * EPILOGUE_BYTES;

// The scheduler leads the slowest reader by at most a tile for each stage, and three more, so the
// queue needs no barrier for its free slots.
constexpr u32 QUEUE = 16;
static_assert(MAX_STAGES + 4 <= QUEUE);

struct StageScales {
  float weights[2], rows[BLOCK_M];
};

struct SharedControl {
  Tile tiles[QUEUE];
  MBarrier posted[QUEUE], full[MAX_STAGES], empty[MAX_STAGES];
  MBarrier tile_wanted, stored, published;
  MBarrier targets_full[2], targets_empty[2];
  u64 targets[2][GATHERED ? BLOCK_M : 1];  // where each row of a GEMM 2 tile goes
  StageScales scales[SCALED ? MAX_STAGES : 1];
  // For the fused layer's inboxes.
  int2 runs[GATHERED ? CACHED_RUNS : 1];
  alignas(8) int inbox[GATHERED ? SORTED_PAIRS : 1];  // sorted pairs, or the dispatch's progress
};

constexpr u32 PIPELINE_BYTES = (SMEM_BYTES - STAGING_BYTES - sizeof(SharedControl)) / 1024 * 1024;

struct SharedBuffers {
  u8 pipeline[PIPELINE_BYTES];
  u8 staging[STAGING_BYTES];
};

struct SharedStorage : SharedBuffers, SharedControl {};
static_assert(sizeof(SharedStorage) <= SMEM_BYTES);

DEVICE u32 cta_rank() { return blockIdx.x % CLUSTER; }

DEVICE u32* finished_tiles(const Params& p, const Tile& tile) {
  return p.counters + SCHEDULER_WORDS + tile.m_block;
}

// A stage is K_ATOMS atoms. Each holds BLOCK_N weight rows, then the tile's token rows. But weights
// in strips come before the atoms, as [strip][atom], and then their scales do likewise.
constexpr bool IN_STRIPS = SCALE_ATOM_BYTES > 0;
constexpr u32 WEIGHT_BYTES = K_ATOMS * BLOCK_N * (WEIGHT_ATOM_BYTES + SCALE_ATOM_BYTES);
constexpr u32 STRIP_CODE_BYTES = K_ATOMS * BLOCK_N * WEIGHT_ATOM_BYTES;
constexpr u32 STRIP_BYTES = IN_STRIPS ? ceil_div(WEIGHT_BYTES, 1024) * 1024 : 0;

__host__ __device__ constexpr u32 atom_bytes(u32 rows) {
  return !IN_STRIPS * BLOCK_N * WEIGHT_ATOM_BYTES + rows * 128;
}
__host__ __device__ constexpr u32 stage_bytes(u32 rows) {
  return STRIP_BYTES + K_ATOMS * atom_bytes(rows);
}
static_assert(PIPELINE_BYTES >= 2 * stage_bytes(BLOCK_M));

// A warp's position in the ring of stages, whose size and number are set at run time.
struct PipelineState {
  u32 atom_size, stages, stage = 0, parity = 0;

  DEVICE explicit PipelineState(const Tile& any)
      : atom_size(atom_bytes(any.max_boxes * BOX_M)), stages(any.stages) {}

  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  DEVICE void skip(u32 k_blocks) {
#pragma unroll 1
    for (stage += k_blocks; stage >= stages; stage -= stages) parity ^= 1;
  }

  DEVICE u32 strips(SharedStorage& s) const { return weights(s, 0) - STRIP_BYTES; }

  DEVICE u32 weights(SharedStorage& s, u32 atom) const {
    const u32 atoms_before = (stage * K_ATOMS + atom) * atom_size;
    return smem_address(s.pipeline) + atoms_before + (stage + 1) * STRIP_BYTES;
  }

  DEVICE u32 rows(SharedStorage& s, u32 atom) const { return weights(s, atom) + atom_bytes(0); }
};

// Waits until the scheduler has posted this CTA's n-th tile.
DEVICE Tile nth_tile(SharedStorage& s, u32 n) {
  s.posted[n % QUEUE].wait(n / QUEUE % 2);
  return s.tiles[n % QUEUE];
}

// By a consumer warp. Every CTA of the cluster multicasts into the stage, so each of them is told.
DEVICE void release_stage(SharedStorage& s, u32 stage) {
  const u32 lane = threadIdx.x % 32;
  if constexpr (CLUSTER > 1) {
    if (lane < CLUSTER) s.empty[stage].arrive_remote(lane);
  } else {
    if (lane == 0) s.empty[stage].arrive();
  }
}

// The addresses of a tile's output rows.
template <class G> struct OutputRows {
  static constexpr u64 ROW_BYTES = G::WIDTH * (G::SECOND ? sizeof(Value) : OPERAND_BYTES);
  u8* first;
  const u64* targets;

  DEVICE OutputRows(const Params& p, const Tile& tile, const u64* targets)
      : first((G::SECOND ? p.out : p.intermediate) + tile.first_row * ROW_BYTES),
        targets(targets) {}

  DEVICE u8* row(u32 i) const {
    return GATHERED && G::SECOND ? reinterpret_cast<u8*>(targets[i]) : first + i * ROW_BYTES;
  }
};
