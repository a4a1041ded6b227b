// What a block's warps share: the queue of tiles, the ring of stages, and the launch's arguments.
#pragma once
#include "async.cuh"
#include "schedule.cuh"
#include "values.cuh"

// With GATHERED, some warps fetch the first GEMM's rows one by one, and a list tells where each row
// of the second GEMM goes. These are the arrivals with which a stage's rows and scales come.
constexpr u32 ROW_ARRIVALS = GATHERED ? 32 * GATHERERS : FP8 ? 33 : 1;

// Results leave through shared memory in chunks, which are smaller where room is short.
constexpr u32 CHUNK_ROWS = FP8 || CONSUMERS > 2 ? 32 : 64;
constexpr u32 CHUNK_BYTES = CHUNK_ROWS * 128, STAGING_BYTES = CONSUMERS * 2 * CHUNK_BYTES;
// The scheduler leads the slowest reader by at most a tile for each stage, and three more.
constexpr u32 QUEUE = 16;
static_assert(MAX_STAGES + 4 <= QUEUE);

struct StageScales {
  float weights[2], rows[TILE_ROWS];
};

struct Bookkeeping {
  Tile tiles[QUEUE];
  Barrier posted[QUEUE], full[MAX_STAGES], empty[MAX_STAGES];
  Barrier tile_wanted, stored, published;
  Barrier listed[2], list_unused[2];
  u64 lists[2][GATHERED ? TILE_ROWS : 1];  // the second GEMM's tiles take turns
  StageScales scales[FP8 ? MAX_STAGES : 1];
  int2 runs[GATHERED ? KEPT_RUNS : 1];  // see `Inbox`
};

constexpr u32 PIPELINE_BYTES = (SHARED_BYTES - STAGING_BYTES - sizeof(Bookkeeping)) / 1024 * 1024;

struct Buffers {
  u8 pipeline[PIPELINE_BYTES];
  u8 staging[STAGING_BYTES];
};

struct Shared : Buffers, Bookkeeping {};
static_assert(sizeof(Shared) <= SHARED_BYTES);

enum TicketWord { NEXT_TICKET, ENDED_BLOCKS };

struct Arguments {
  const int* counts;  // without them, every expert takes all the rows of x
  const u8* gate_up;
  const Value* first_bias;
  const Value* second_bias;
  const float* x_scales;
  const float* first_scales;
  const float* second_scales;
  u8* inner;
  float* inner_scales;  // [group, row]
  u8* out;
  // Those of `TicketWord`, then finished tiles for each row tile, then split-K arrivals. A launch
  // finds them at zero, and leaves them so.
  u32* counters;
  float4* partials;
  u32 experts, capacity, max_row_tiles, band;
};

DEVICE u32 block_rank() { return blockIdx.x % CLUSTER; }
DEVICE u32* finished_tiles(const Arguments& a, const Tile& tile) {
  return a.counters + TICKET_WORDS + tile.row_tile;
}

// Through a shuffle, the compiler knows that a value is the same in all lanes.
DEVICE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

__host__ __device__ constexpr u32 slab_bytes(u32 rows) { return (WEIGHT_ROWS + rows) * 128; }
static_assert(PIPELINE_BYTES >= 2 * SLABS * slab_bytes(TILE_ROWS));

// A position in the ring of stages. A slab holds its weights, then its rows.
struct Ring {
  u32 slab_size, stages, stage = 0, parity = 0;

  DEVICE explicit Ring(const Tile& any)
      : slab_size(slab_bytes(any.tallest * BOX_ROWS)), stages(any.stages) {}

  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  DEVICE u32 weights(Shared& s, u32 slab) const {
    return shared_address(s.pipeline) + (stage * SLABS + slab) * slab_size;
  }

  DEVICE u32 rows(Shared& s, u32 slab) const { return weights(s, slab) + slab_bytes(0); }
};

DEVICE Tile nth_tile(Shared& s, u32 n) {
  s.posted[n % QUEUE].wait(n / QUEUE % 2);
  return s.tiles[n % QUEUE];
}

// A stage holds rows from every block of the cluster, so each of them is told.
DEVICE void release_stage(Shared& s, u32 stage) {
  const u32 lane = threadIdx.x % 32;
  if constexpr (CLUSTER > 1) {
    if (lane < CLUSTER) s.empty[stage].arrive_in_block(lane);
  } else {
    if (lane == 0) s.empty[stage].arrive();
  }
}

// Where the rows of a tile's results start.
template <class G> struct Results {
  static constexpr u64 ROW_BYTES = G::WIDTH * (G::SECOND ? sizeof(Value) : OPERAND_BYTES);
  u8* first;
  const u64* list;

  DEVICE Results(const Arguments& a, const Tile& tile, const u64* list)
      : first((G::SECOND ? a.out : a.inner) + tile.first_row * ROW_BYTES), list(list) {}

  DEVICE u8* row(u32 number) const {
    return GATHERED && G::SECOND ? reinterpret_cast<u8*>(list[number]) : first + number * ROW_BYTES;
  }
};
