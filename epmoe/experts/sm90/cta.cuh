// Both grouped GEMMs of all experts in one persistent, warp-specialised launch.
//
//   warps                 role       does
//   0 .. 4 CONSUMERS - 1  consumers  wgmma, then the epilogue (the format's main loop header)
//   the next              scheduler  claims tile indices from a global counter, and posts the tiles
//   the next              weights    TMA loads of gate_up and down
//   the next              rows       TMA loads of x and intermediate, and cp.async of scales
//   the next              publisher  tells other CTAs that a tile of GEMM 1 is in global memory
//
// With GATHERED, the warps from `rows` on gather x with cp.async, and the scheduler publishes.
//
//   mbarrier          from           to             says
//   posted[n]         scheduler      all            the n-th tile is in the queue
//   full[stage]       weights, rows  consumers      the stage has landed
//   empty[stage]      consumers      weights, rows  the stage has been multiplied
//   tile_wanted       weights        scheduler      the current tile has LOOKAHEAD K blocks left
//   stored            consumers      publisher      a GEMM 1 tile's stores are issued
//   published         publisher      consumers      `stored` may be used again
//   targets_full[i]   gather warp 1  consumers      a GEMM 2 tile's row addresses are listed
//   targets_empty[i]  consumers      gather warp 1  the list may be overwritten
//
// A tile of GEMM 2 spins on a global counter until GEMM 1 has written its rows. Those tiles have
// lower indices, so running CTAs hold them, and the launch ends however few CTAs are resident.
#pragma once
#include "experts/sm90/producer.cuh"

enum ProducerWarp : u32 { SCHEDULER_WARP, WEIGHTS_WARP, ROWS_WARP, PUBLISHER_WARP };

static_assert(GATHER_WARPS == 2 || (GATHER_WARPS == 6 && GATHERED && !SCALED));
constexpr u32 CTA_THREADS = 128 * CONSUMERS + 32 * (ROWS_WARP + GATHER_WARPS);

// The biases and scales that a tile's epilogue will load. Beside the weights' stream, a load from
// HBM would stall it for 2 us.
template <class G> DEVICE void prefetch_channels(const Params& p, const Tile& tile) {
  constexpr u32 SECTORS = G::CTA_WIDTH / 8;  // of scales
  const u32 half = threadIdx.x / SECTORS, n_block = tile.n_block * CLUSTER + cta_rank();
  const u32 channel = n_block * G::CTA_WIDTH + threadIdx.x % SECTORS * 8;
  if (half > G::GATED || channel >= G::WIDTH) return;
  const u64 at = u64(G::GATED ? 2 * tile.expert + half : tile.expert) * G::WIDTH + channel;
  if (G::HAS_BIAS) prefetch_l2(biases_of<G>(p) + at);
  if (CHANNEL_SCALED) prefetch_l2(scales_of<G>(p) + at);
}

// Returns how many tiles this CTA had.
DEVICE u32 consume(SharedStorage& s, const Params& p, u32 warpgroup) {
  PipelineState pipe(nth_tile(s, 0));
  pipe.atom_size = warp_uniform(pipe.atom_size), pipe.stages = warp_uniform(pipe.stages);
  Consumer consumer(s, warpgroup);
  for (u32 n = 0, lists = 0;; ++n) {
    const Tile ahead = nth_tile(s, n);
    const u32 rows = warp_uniform(ahead.rows), k_blocks = warp_uniform(ahead.k_end - ahead.k_begin);
    if (!rows) return n;
    ahead.in_gemm2 ? prefetch_channels<Gemm2>(p, ahead) : prefetch_channels<Gemm1>(p, ahead);
    consumer.mainloop(s, pipe, rows, k_blocks, GATHERED && !warp_uniform(ahead.in_gemm2));
    const Tile tile = s.tiles[n % QUEUE];  // read again, so that the main loop holds no copy
    if (warp_uniform(tile.in_gemm2)) {
      if (GATHERED) s.targets_full[lists % 2].wait(lists / 2 % 2);
      consumer.epilogue(p, tile, OutputRows<Gemm2>(p, tile, s.targets[lists % 2]));
      if (GATHERED) s.targets_empty[lists++ % 2].arrive_as_warp();
    } else {
      consumer.epilogue(p, tile, OutputRows<Gemm1>(p, tile, nullptr));
      s.published.wait((n - lists) % 2 ^ 1);
      s.stored.arrive_as_warp();
    }
  }
}

// Touches no global memory, so it may precede pdl_wait(). In a cluster, a cluster barrier must
// follow before `run_cta`.
DEVICE SharedStorage& prepare_cta(const TensorMaps& maps) {
  extern __shared__ __align__(1024) u8 smem[];
  SharedStorage& s = *reinterpret_cast<SharedStorage*>(smem);
  const u32 warp = warp_uniform(threadIdx.x / 32);
  // One lane of each warp, with constant addresses. Giving each lane a barrier takes 2 us.
  if (warp < 5 && elect_one_sync()) {
    if (warp == 0) init_all(s.posted, 1);
    if (warp == 1) init_all(s.full, 1 + ROW_ARRIVALS), s.tile_wanted.init(1);
    if (warp == 2) init_all(s.empty, 4 * CONSUMERS * CLUSTER), s.stored.init(4 * CONSUMERS);
    if (warp == 3) {
      prefetch_tensormap(maps.x), prefetch_tensormap(maps.gate_up);
      prefetch_tensormap(maps.intermediate);
    }
    if (warp == 0 && IN_STRIPS) prefetch_tensormap(maps.gate_up_scales);
    if (warp == 1 && IN_STRIPS) prefetch_tensormap(maps.down_scales);
    if (warp == 4) {
      prefetch_tensormap(maps.down), s.published.init(1);
      if (GATHERED) init_all(s.targets_full, 32), init_all(s.targets_empty, 4 * CONSUMERS);
    }
    if constexpr (CLUSTER > 1) fence_mbarrier_init();
  }
  __syncthreads();
  return s;
}

DEVICE void load_all_rows(SharedStorage& s, const TensorMaps& maps, const Params& p) {
  if (!SCALED && !elect_one_sync()) return;
  Tile tile = nth_tile(s, 0);
  PipelineState pipe(tile);
  for (u32 n = 1; tile.rows; tile = nth_tile(s, n++))
    load_rows(s, p, tile.in_gemm2 ? maps.intermediate : maps.x, tile, pipe);
}

// `produce_rows(warp)` brings every tile's rows: on GATHER_WARPS warps with GATHERED, else on one.
// The consumers end with `finish(tiles)`.
template <class Counts, class ProduceRows, class Finish>
DEVICE void run_cta(SharedStorage& s, const TensorMaps& maps, const Params& p, Counts counts,
                    u32 first_index, ProduceRows produce_rows, Finish finish) {
  const u32 warp = warp_uniform(threadIdx.x / 32), role = warp - 4 * CONSUMERS;
  if (warp < 4 * CONSUMERS) {
    if constexpr (Consumer::NEEDS_SETMAXNREG) setmaxnreg_inc<Consumer::REGISTERS>();
    finish(consume(s, p, warp / 4));
  } else {
    if constexpr (Consumer::NEEDS_SETMAXNREG) setmaxnreg_dec<Consumer::PRODUCER_REGISTERS>();
    if (role == SCHEDULER_WARP && cta_rank() == 0) {
      schedule_tiles(s, p, counts, first_index);
    } else if (role == WEIGHTS_WARP) {
      if (elect_one_sync()) load_weights(s, maps, p);
    } else if (role == ROWS_WARP || (GATHERED && role > ROWS_WARP)) {
      produce_rows(role - ROWS_WARP);
      if constexpr (SCALED || GATHERED) cp_async_wait_all();
      __syncwarp();
      if (role == ROWS_WARP) reset_counters(p);
    } else if (!GATHERED && role == PUBLISHER_WARP && elect_one_sync()) {
      prefetch_first_weights(p);
      for (u32 n = 0; publish_tile(s, p, n, n);) ++n;
    }
  }
  // No CTA may exit while another of its cluster can still reach its barriers.
  __syncwarp();
  if constexpr (CLUSTER > 1) cluster_sync();
}
