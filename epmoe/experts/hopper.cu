// Both GEMMs of every expert in one persistent launch, for sm_90a.
//
// Weights are the instruction's 64-row operand and tokens its narrow or wide one, so a tile costs
// what its rows need, from 16 to 256. Clusters take tickets from a counter. A tile of the second
// GEMM waits until the first GEMM has written its rows; those tiles have lower tickets, so they
// are in the hands of running blocks, and the launch ends however few blocks are resident.
//
// A block has CONSUMERS warpgroups that multiply, then one warp each to schedule (in the first
// block of a cluster), load weights, load rows, and publish finished tiles of the first GEMM.
#include "epilogue.cuh"

constexpr u32 STAGING_BYTES = CONSUMERS * 2 * CHUNK_BYTES;
constexpr u32 PIPELINE_BYTES = SHARED_BYTES - STAGING_BYTES - 2048;
// The scheduler leads the slowest reader by at most a tile for each stage, and three more.
constexpr u32 QUEUE = 16;
static_assert(MAX_STAGES + 4 <= QUEUE);

struct Shared {
  u8 pipeline[PIPELINE_BYTES];
  u8 staging[STAGING_BYTES];
  Tile tiles[QUEUE];
  Barrier posted[QUEUE], full[MAX_STAGES], empty[MAX_STAGES];
  Barrier tile_wanted, stored, published;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && PIPELINE_BYTES % 1024 == 0);

struct Arguments {
  const int* counts;
  const u8* gate_up;
  const Value* first_bias;
  const Value* second_bias;
  Value* inner;
  Value* out;
  u32* counters;  // the ticket, then finished tiles for each row tile, then split-K arrivals
  float4* partials;
  u32 experts, capacity, max_row_tiles, band;
};

DEVICE u32 block_rank() { return blockIdx.x % CLUSTER; }
DEVICE u32* finished_tiles(const Arguments& a, const Tile& tile) {
  return a.counters + TICKET_WORDS + tile.row_tile;
}

__host__ __device__ constexpr u32 slab_bytes(u32 rows) { return (WEIGHT_ROWS + rows) * 128; }
static_assert(PIPELINE_BYTES >= 2 * SLABS * slab_bytes(TILE_ROWS));

// A position in the ring of stages. A slab holds its weights, then its rows.
struct Ring {
  u32 slab_size, stages, stage = 0, parity = 0;

  DEVICE explicit Ring(const Tile& any) : slab_size(slab_bytes(any.tallest)), stages(any.stages) {}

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

DEVICE void schedule_tiles(Shared& s, const Arguments& a) {
  const u32 lane = threadIdx.x % 32;
  const auto take_ticket = [&] { return lane == 0 ? fetch_and_increment(a.counters) : 0; };
  u32 ticket = take_ticket();
  Schedule schedule(a.counts, a.experts, a.capacity, a.band);
  const u32 stages = min(PIPELINE_BYTES / (SLABS * slab_bytes(schedule.tallest)), MAX_STAGES);
  for (u32 n = 0;; ++n) {
    Tile tile = schedule.tile(__shfl_sync(ALL_LANES, ticket, 0));
    tile.tallest = schedule.tallest, tile.stages = stages;
    Tile* slot = &s.tiles[n % QUEUE];
    Barrier& posted = s.posted[n % QUEUE];
    if (lane == 0) {
      *slot = tile;
      posted.arrive();
      for (u32 rank = 1; rank < CLUSTER; ++rank) {
        uint4* halves = reinterpret_cast<uint4*>(slot);
        uint4 copy[2];
        memcpy(copy, &tile, sizeof tile);
        posted.arrive_in_block_expecting(rank, sizeof tile);
        store_in_block(rank, halves, copy[0], posted);
        store_in_block(rank, halves + 1, copy[1], posted);
      }
    }
    if (!tile.rows) return;
    s.tile_wanted.wait(n % 2);
    ticket = take_ticket();
  }
}

DEVICE void load_weights(Shared& s, const TensorMap& gate_up, const TensorMap& down) {
  Tile tile = nth_tile(s, 0);
  Ring ring(tile);
  for (u32 n = 1; tile.rows; tile = nth_tile(s, n++)) {
    const u64 policy = cache_policy(tile.only_row_tile);
    const u32 column = tile.column * CLUSTER + block_rank();
    // Asking late leaves the tile to whichever cluster is free first.
    const u32 ask_at = tile.end_step - min(LOOKAHEAD_STEPS, tile.end_step - tile.first_step);
    for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
      s.empty[ring.stage].wait(ring.parity ^ 1);
      Barrier& full = s.full[ring.stage];
      full.arrive_expecting(SLABS * WEIGHT_ROWS * 128);
#pragma unroll
      for (u32 slab = 0; slab < SLABS; ++slab) {
        const u32 k = step * STEP_VALUES + slab * SLAB_VALUES, target = ring.weights(s, slab);
        if (First::GATED && !tile.second) {
          copy_box(target, gate_up, full, k, 0, 0, column * WEIGHT_ROWS / 16, tile.expert, policy);
        } else {
          const TensorMap& map = tile.second ? down : gate_up;
          copy_box(target, map, full, k, column * WEIGHT_ROWS, tile.expert, policy);
        }
      }
      if (step == ask_at) s.tile_wanted.arrive();
    }
  }
}

// The last box may reach into another expert's rows, or rows that hold anything. Each row makes
// sums of its own, and theirs are never written.
DEVICE void load_rows(Shared& s, const Arguments& a, const TensorMap& x, const TensorMap& inner) {
  Tile tile = nth_tile(s, 0);
  Ring ring(tile);
  for (u32 n = 1; tile.rows; tile = nth_tile(s, n++)) {
    if (tile.second) {
      const u32* finished = finished_tiles(a, tile);
      spin_until([&] { return load_acquire(finished) == First::TICKETS_PER_ROW_TILE * CLUSTER; });
      fence_tensor_copies();
    }
    const TensorMap& map = tile.second ? inner : x;
    const u32 height = ceil_div(tile.rows, BOX_ROWS) * BOX_ROWS;
    for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
      s.empty[ring.stage].wait(ring.parity ^ 1);
      Barrier& full = s.full[ring.stage];
      full.arrive_expecting(SLABS * height * 128);
#pragma unroll 1
      for (u32 top = block_rank() * BOX_ROWS; top < height; top += CLUSTER * BOX_ROWS) {
#pragma unroll
        for (u32 slab = 0; slab < SLABS; ++slab) {
          const u32 k = step * STEP_VALUES + slab * SLAB_VALUES;
          const u32 target = ring.rows(s, slab) + top * 128;
          if constexpr (CLUSTER > 1) {
            multicast_box(target, map, full, k, tile.first_row + top, (1 << CLUSTER) - 1);
          } else {
            copy_box(target, map, full, k, tile.first_row + top);
          }
        }
      }
    }
  }
}

// A release waits for the stores before it, which the consumers have no time for.
DEVICE void publish_tiles(Shared& s, const Arguments& a) {
  for (u32 n = 0;; ++n) {
    const Tile tile = nth_tile(s, n);
    if (!tile.rows) return;
    s.stored.wait(n % 2);
    if (!tile.second) {
      fence_tensor_copies();
      add_release(finished_tiles(a, tile));
    }
    s.published.arrive();
  }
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

template <int N> DEVICE void multiply(Shared& s, Ring& ring, Sums& sums, u32 steps, u32 group) {
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step, ring.advance()) {
    s.full[ring.stage].wait(ring.parity);
#pragma unroll
    for (u32 slab = 0; slab < SLABS; ++slab) {
      wgmma<N>(sums, wgmma_operand(ring.weights(s, slab) + group * 64 * 128),
               wgmma_operand(ring.rows(s, slab)), step || slab);
    }
    wgmma_wait();
    release_stage(s, ring.stage);
  }
}

// Finds the narrowest instruction, from LOW to HIGH, that covers the rows.
template <int LOW, int HIGH>
DEVICE void multiply_rows(Shared& s, Ring& ring, Sums& sums, u32 steps, u32 group, u32 rows) {
  constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
  if constexpr (LOW == HIGH) {
    multiply<LOW>(s, ring, sums, steps, group);
  } else if (rows <= MIDDLE) {
    multiply_rows<LOW, MIDDLE>(s, ring, sums, steps, group, rows);
  } else {
    multiply_rows<MIDDLE + 16, HIGH>(s, ring, sums, steps, group, rows);
  }
}

template <class G>
DEVICE void finish(const Arguments& a, Sums& sums, const Tile& tile, u32 group, Writer& writer) {
  const u32 strip = (tile.column * CLUSTER + block_rank()) * CONSUMERS + group;
  const u32 channel = strip * (G::BLOCK_WIDTH / CONSUMERS);
  const Value* biases = G::SECOND ? a.second_bias : a.first_bias;
  Value* target = G::SECOND ? a.out : a.inner;
  if constexpr (G::SPLITS == 1) {
    writer.write<G>([&](u32 j) { return piece_of(sums, j); }, tile, channel, biases, target);
  } else {
    // A row tile's two GEMMs never run together, so they share their slots.
    const u64 slot = u64(tile.row_tile) * STRIPS + strip;
    u32* arrivals = a.counters + TICKET_WORDS + a.max_row_tiles + slot;
    const u32 slot_size = max(FIRST_SPLITS, SECOND_SPLITS) * TILE_ROWS * 16;
    const Partials<G::SPLITS> partials = {a.partials + slot * slot_size, arrivals};
    if (!partials.deposit(sums, tile, group)) return;
    writer.write<G>([&](u32 j) { return partials.total(j); }, tile, channel, biases, target);
  }
}

DEVICE void consume(Shared& s, const Arguments& a, u32 group) {
  // Through a shuffle, the compiler knows that a value is the same in all lanes.
  const auto uniform = [](u32 value) { return __shfl_sync(ALL_LANES, value, 0); };
  Ring ring(nth_tile(s, 0));
  ring.slab_size = uniform(ring.slab_size), ring.stages = uniform(ring.stages);
  Writer writer(shared_address(s.staging) + group * 2 * CHUNK_BYTES, group);
  Sums sums = {};
  for (u32 n = 0;; ++n) {
    const Tile tile = nth_tile(s, n);
    const u32 rows = uniform(tile.rows), steps = uniform(tile.end_step - tile.first_step);
    if (!rows) return;
    multiply_rows<16, TILE_ROWS>(s, ring, sums, steps, group, rows);
    pin(sums);
    if (tile.second) {
      finish<Second>(a, sums, tile, group, writer);
    } else {
      finish<First>(a, sums, tile, group, writer);
    }
    // Also in the second GEMM, so that the queue cannot lap the publisher.
    s.published.wait(n % 2 ^ 1);
    __syncwarp();
    if (threadIdx.x % 32 == 0) s.stored.arrive();
  }
}

// Memory is idle until the first tickets are decoded, and those are likely to want these bytes.
DEVICE void prefetch_first_weights(const Arguments& a) {
  constexpr u64 EXPERT_BYTES = u64(First::GATED ? 2 : 1) * INNER * HIDDEN * sizeof(Value);
  const u64 start = u64(blockIdx.x) * PREFETCH_BYTES;
  if (PREFETCH_BYTES && start + PREFETCH_BYTES <= a.experts * EXPERT_BYTES) {
    prefetch_into_l2(a.gate_up + start, PREFETCH_BYTES, cache_policy(true));
  }
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
    expert_ffn(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap gate_up,
               const __grid_constant__ TensorMap inner, const __grid_constant__ TensorMap down,
               const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  // One lane with constant addresses: a barrier for each lane would take 2 us.
  if (warp < 4 && elect_one_lane()) {
    if (warp == 0) init_all(s.posted, 1);
    if (warp == 1) init_all(s.full, 2), s.tile_wanted.init(1), s.published.init(1);
    if (warp == 2) init_all(s.empty, 4 * CONSUMERS * CLUSTER), s.stored.init(4 * CONSUMERS);
    if (warp == 3) prefetch(x), prefetch(gate_up), prefetch(inner), prefetch(down);
    if constexpr (CLUSTER > 1) publish_barriers();
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) meet_cluster();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp < 4 * CONSUMERS) {
    consume(s, a, warp / 4);
  } else if (warp % 4 == 0) {
    if (block_rank() == 0) schedule_tiles(s, a);
  } else if (elect_one_lane()) {
    if (warp % 4 == 1) load_weights(s, gate_up, down);
    if (warp % 4 == 2) load_rows(s, a, x, inner);
    if (warp % 4 == 3) prefetch_first_weights(a), publish_tiles(s, a);
  }
  // No block may leave while another can still reach its barriers.
  __syncwarp();
  if constexpr (CLUSTER > 1) sync_cluster();
}
