// Both GEMMs of every expert in one persistent launch, for sm_90a: a block's start and its roles.
//
// Clusters take tickets from a counter. A tile of the second GEMM waits until the first GEMM has
// written its rows; those tiles have lower tickets, so they are in the hands of running blocks, and
// the launch ends however few blocks are resident.
//
// A block has CONSUMERS warpgroups that multiply, and one or two that feed them.
#pragma once
#include "feed.cuh"
#if FP8
#include "consumer_fp8.cuh"
#else
#include "consumer.cuh"
#endif

// Two warps schedule and load weights; the others fetch rows.
static_assert(GATHERERS == 2 || (GATHERERS == 6 && GATHERED && !FP8));
constexpr u32 BLOCK_THREADS = 128 * CONSUMERS + 32 * (2 + GATHERERS);

// Where an even share of the SM's registers cannot hold the sums, the feeders give some up.
constexpr bool MOVES_REGISTERS = FP8 || PANELS > 1;
constexpr u32 CONSUMER_REGISTERS = FP8 ? 232 : 224, FEEDER_REGISTERS = FP8 ? 40 : 32;

struct Maps {
  TensorMap x, gate_up, inner, down;
};

DEVICE void consume(Shared& s, const Arguments& a, u32 group) {
  Ring ring(nth_tile(s, 0));
  ring.slab_size = uniform(ring.slab_size), ring.stages = uniform(ring.stages);
  Consumer consumer(s, group);
  for (u32 n = 0, lists = 0;; ++n) {
    const Tile ahead = nth_tile(s, n);
    const u32 rows = uniform(ahead.rows), steps = uniform(ahead.end_step - ahead.first_step);
    if (!rows) return;
    consumer.multiply(s, ring, rows, steps, GATHERED && !uniform(ahead.second));
    const Tile tile = s.tiles[n % QUEUE];  // read again, to spare registers
    if (uniform(tile.second)) {
      if (GATHERED) s.listed[lists % 2].wait(lists / 2 % 2);
      consumer.finish(a, tile, Results<Second>(a, tile, s.lists[lists % 2]));
      if (GATHERED) s.list_unused[lists++ % 2].arrive_as_warp();
    } else {
      consumer.finish(a, tile, Results<First>(a, tile, nullptr));
      s.published.wait(n % 2 ^ 1);
      s.stored.arrive_as_warp();
    }
  }
}

// Touches no global memory. In a cluster, `meet_cluster()` must follow before `run_block`.
DEVICE Shared& prepare_block(const Maps& maps) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const u32 warp = uniform(threadIdx.x / 32);
  // One lane with constant addresses: a barrier for each lane would take 2 us.
  if (warp < 5 && elect_one_lane()) {
    if (warp == 0) init_all(s.posted, 1);
    if (warp == 1) init_all(s.full, 1 + ROW_ARRIVALS), s.tile_wanted.init(1);
    if (warp == 2) init_all(s.empty, 4 * CONSUMERS * CLUSTER), s.stored.init(4 * CONSUMERS);
    if (warp == 3) prefetch(maps.x), prefetch(maps.gate_up), prefetch(maps.inner);
    if (warp == 4) {
      prefetch(maps.down), s.published.init(1);
      if (GATHERED) init_all(s.listed, 32), init_all(s.list_unused, 4 * CONSUMERS);
    }
    if constexpr (CLUSTER > 1) publish_barriers();
  }
  __syncthreads();
  return s;
}

// With GATHERED, `gather(which, ring)` runs on GATHERERS warps. It returns the number of the first
// tile whose rows it has not loaded; the second warp returns only when it has written all lists.
template <class Counts, class Gather>
DEVICE void run_block(Shared& s, const Maps& maps, const Arguments& a, Counts counts,
                      u32 first_ticket, Gather gather) {
  const u32 warp = uniform(threadIdx.x / 32), job = warp - 4 * CONSUMERS;
  if (warp < 4 * CONSUMERS) {
    if constexpr (MOVES_REGISTERS) take_registers<CONSUMER_REGISTERS>();
    consume(s, a, warp / 4);
  } else {
    if constexpr (MOVES_REGISTERS) keep_registers<FEEDER_REGISTERS>();
    if (job == 0 && block_rank() == 0) {
      schedule_tiles(s, a, counts, first_ticket);
    } else if (job == 1) {
      if (elect_one_lane()) load_weights(s, maps.gate_up, maps.down);
    } else if (job == 2 || (GATHERED && job > 2)) {
      Ring ring(nth_tile(s, 0));
      const u32 first_tile = gather(job - 2, ring);
      if (job == 2) {
        if (FP8 || elect_one_lane()) load_rows(s, a, maps.x, maps.inner, first_tile, ring);
        __syncwarp();
        reset_counters(a);
      }
    } else if (job == (GATHERED ? 0 : 3) && elect_one_lane()) {
      if (!GATHERED) prefetch_first_weights(a);
      for (u32 n = 0; publish_tile(s, a, n);) ++n;
    }
  }
  // No block may leave while another can still reach its barriers.
  __syncwarp();
  if constexpr (CLUSTER > 1) sync_cluster();
}
