// The producer warps: the scheduler, the two TMA loaders, and the publisher of GEMM 1's tiles.
#pragma once
#include "experts/sm90/pipeline.cuh"
#include MAINLOOP_HEADER

// Tensor maps count 16-bit elements whatever the format, so an atom of ATOM_BYTES is half as many.
template <u32 ATOM_BYTES> DEVICE u32 k_coordinate(u32 k_block, u32 atom) {
  return (k_block * K_ATOMS + atom) * (ATOM_BYTES / 2);
}

// A stage's weights are a box for each atom, or one box of strips. Those have 8-byte elements, so
// an atom of a strip's 8 rows is as many elements as it is bytes of one row.
constexpr u32 WEIGHT_BOXES = IN_STRIPS ? 1 : K_ATOMS;
DEVICE u32 weight_coordinate(u32 k_block, u32 box) {
  return k_coordinate<(IN_STRIPS ? 2 : 1) * WEIGHT_ATOM_BYTES>(k_block, box);
}

// Whether GEMM 1 has written all of an M block's intermediate rows.
DEVICE bool gemm1_done(u32 finished) { return finished == Gemm1::TILES_PER_M_BLOCK * CLUSTER; }

// By one lane. A release stalls until the stores before it have landed, so it is kept out of the
// consumers. Returns false if the tile is not of GEMM 1. So many `earlier` tiles were.
DEVICE bool publish_tile(SharedStorage& s, const Params& p, u32 n, u32 earlier) {
  const Tile tile = nth_tile(s, n);
  if (!tile.rows || tile.in_gemm2) return false;
  s.stored.wait(earlier % 2);
  fence_proxy_async_global();
  red_release_gpu_add(finished_tiles(p, tile), 1);
  s.published.arrive();
  return true;
}

constexpr u32 NO_TILE = ~0u;

// Any thread may call this; the scheduler's first lane gets the index.
DEVICE u32 claim_tile_index(const Params& p) {
  const bool claims = threadIdx.x == 128 * CONSUMERS && cta_rank() == 0;
  return claims ? atom_relaxed_gpu_inc(p.counters + NEXT_TILE) : NO_TILE;
}

// By one warp of the cluster's first CTA. Posts each tile in the queue of every CTA of the cluster.
// `Counts` that have a `size` and an `expert` number the experts in a shorter list of their own.
// Those that have a `wait_for_rows` count rows that may still be on their way.
template <class Counts>
DEVICE void schedule_tiles(SharedStorage& s, const Params& p, Counts counts, u32 index) {
  const u32 lane = threadIdx.x % 32;
  constexpr bool RENUMBERED = requires { counts.expert(0u); };
  u32 listed = p.experts;
  if constexpr (RENUMBERED) listed = counts.size();
  TileScheduler scheduler(counts, listed, p.capacity, p.group_m);
  const u32 stages = min(PIPELINE_BYTES / stage_bytes(scheduler.max_boxes * BOX_M), MAX_STAGES);
  for (u32 n = 0, published = 0;; ++n) {
    Tile tile = scheduler.tile(warp_uniform(index), GATHERED ? p.lead : ~0u);
    if constexpr (RENUMBERED) tile.expert = counts.expert(tile.expert);
    tile.max_boxes = scheduler.max_boxes, tile.stages = stages;
    Tile* slot = &s.tiles[n % QUEUE];
    MBarrier& posted = s.posted[n % QUEUE];
    if (lane == 0) *slot = tile;
    // With GATHERED the publisher's warp is gathering, so this one publishes the tile before.
    bool to_publish = GATHERED && n && lane == 0;
    if constexpr (requires { counts.wait_for_rows(0u); }) {
      if (tile.rows && !tile.in_gemm2 && !counts.has_rows(tile.expert)) {
        if (to_publish) published += publish_tile(s, p, n - 1, published);
        to_publish = false;
        counts.wait_for_rows(tile.expert);
      }
    }
    if (lane == 0) {
      posted.arrive();
      for (u32 rank = 1; rank < CLUSTER; ++rank) {
        uint4* halves = reinterpret_cast<uint4*>(slot);
        uint4 copy[2];
        memcpy(copy, &tile, sizeof tile);
        posted.arrive_expect_tx_remote(rank, sizeof tile);
        st_async_remote(rank, halves, copy[0], posted);
        st_async_remote(rank, halves + 1, copy[1], posted);
      }
      if (to_publish) published += publish_tile(s, p, n - 1, published);
    }
    if (!tile.rows) return;
    // While its tile waits for GEMM 1, a cluster claims no other, which a free one could start.
    if (tile.in_gemm2)
      spin_until([&] { return gemm1_done(ld_relaxed_gpu(finished_tiles(p, tile))); });
    s.tile_wanted.wait(n % 2);
    index = claim_tile_index(p);
  }
}

// Calls `use(coordinates...)` for one box of weights, in the form that `weights_map` in
// tensor_maps.py gives them.
template <class Use>
DEVICE void with_weight_box(bool in_gemm2, u32 expert, u32 n_block, u32 k, Use use) {
  if (!Gemm1::GATED || in_gemm2) {
    use(k, n_block * (IN_STRIPS ? BLOCK_N / 8 : BLOCK_N), expert);
  } else if constexpr (2 * GATE_ROWS == BLOCK_N) {
    use(k, n_block * GATE_ROWS, 2 * expert);
  } else {
    use(k, 0, 0, n_block * BLOCK_N / (2 * GATE_ROWS), expert);
  }
}

struct LoadBox {
  const TensorMap& map;
  u32 target;
  MBarrier& full;
  u64 policy;

  template <class... Coordinates> DEVICE void operator()(Coordinates... at) const {
    tma_load(target, map, full, at..., policy);
  }
};

struct PrefetchBox {
  const TensorMap& map;

  template <class... Coordinates> DEVICE void operator()(Coordinates... at) const {
    tma_prefetch(map, at...);
  }
};

DEVICE void prefetch_gate_up(const TensorMap& map, u32 expert, u32 n_block, u32 k_block) {
#pragma unroll
  for (u32 box = 0; box < WEIGHT_BOXES; ++box)
    with_weight_box(false, expert, n_block, weight_coordinate(k_block, box), PrefetchBox{map});
}

// While the first rows cross the link, so many K blocks of the first tiles' weights come into L2.
// More delay the rows, and short tiles gain nothing.
constexpr u32 HEAD_START = 3;
DEVICE bool has_head_start(const Params& p) {
  return GATHERED && Gemm1::K_BLOCKS >= 32 && Gemm1::SPLITS == 1 && p.one_block_each;
}

// By one lane. Weights wait for nothing but a free stage, so they stream across both GEMMs.
DEVICE void load_weights(SharedStorage& s, const TensorMaps& maps, const Params& p) {
  Tile tile = nth_tile(s, 0);
  PipelineState pipe(tile);
  for (u32 n = 1; tile.rows; tile = nth_tile(s, n++)) {
    const u64 policy = l2_cache_policy(tile.only_m_block);
    const u32 n_block = tile.n_block * CLUSTER + cta_rank();
    // Claiming late leaves the next tile to whichever cluster is free first.
    const u32 claim_at = tile.k_end - min(LOOKAHEAD, tile.k_end - tile.k_begin);
    for (u32 k_block = tile.k_begin; k_block < tile.k_end; ++k_block, pipe.advance()) {
      s.empty[pipe.stage].wait(pipe.parity ^ 1);
      MBarrier& full = s.full[pipe.stage];
      full.arrive_expect_tx(WEIGHT_BYTES);
      const TensorMap& map = tile.in_gemm2 ? maps.down : maps.gate_up;
#pragma unroll
      for (u32 box = 0; box < WEIGHT_BOXES; ++box) {
        const LoadBox load = {map, IN_STRIPS ? pipe.strips(s) : pipe.weights(s, box), full, policy};
        with_weight_box(tile.in_gemm2, tile.expert, n_block, weight_coordinate(k_block, box), load);
      }
      if constexpr (IN_STRIPS) {
        // Later stages want the rest of these cache lines.
        const LoadBox load = {tile.in_gemm2 ? maps.down_scales : maps.gate_up_scales,
                              pipe.strips(s) + STRIP_CODE_BYTES, full, l2_cache_policy(false)};
        const u32 k = k_block * K_ATOMS * SCALE_ATOM_BYTES;
        with_weight_box(tile.in_gemm2, tile.expert, n_block, k, load);
      }
      // Or HBM would idle while the head start is read from L2.
      const u32 ahead = k_block + HEAD_START;
      if (has_head_start(p) && n == 1 && !tile.in_gemm2 && ahead < tile.k_end)
        prefetch_gate_up(map, tile.expert, n_block, ahead);
      if (k_block == claim_at) s.tile_wanted.arrive();
    }
  }
}

// Copies a tile's scales, one K block after another. Used by a whole warp.
struct ScaleLoader {
  const float *weights, *rows;
  u32 row_count, lane = lane_id_unhoisted();

  DEVICE ScaleLoader(const Params& p, const Tile& tile, u32 first_row) {
    weights = tile.in_gemm2 ? weight_scales<Gemm2>(p, tile, lane % 2)
                            : weight_scales<Gemm1>(p, tile, lane % 2);
    rows = tile.in_gemm2 ? p.intermediate_scales + first_row + lane
                         : p.x_scales + u64(first_row + lane) * Gemm1::K_BLOCKS;
    row_count = tile.rows;
  }

  DEVICE void load_next(const Params& p, bool in_gemm2, StageScales& target) {
    if (!CHANNEL_SCALED && lane < 2) cp_async_4(target.weights + lane, weights);
#pragma unroll
    for (u32 top = 0; top < BLOCK_M; top += 32) {
      const float* source = rows + (in_gemm2 ? top : top * Gemm1::K_BLOCKS);
      if (top + lane < row_count) cp_async_4(target.rows + top + lane, source);
    }
    ++weights, rows += in_gemm2 ? p.capacity : 1;
  }
};

// By one lane, or by a whole warp if SCALED. A tile's last box may reach into rows that hold
// anything. That is harmless: rows do not mix in a GEMM, and their results are never stored.
DEVICE void load_rows(SharedStorage& s, const Params& p, const TensorMap& map, const Tile& tile,
                      PipelineState& pipe) {
  if (tile.in_gemm2) {
    spin_until([&] { return gemm1_done(ld_acquire_gpu(finished_tiles(p, tile))); });
    fence_proxy_async_global();
  }
  const u32 first_row = tile.in_gemm2 || p.counts ? tile.first_row : tile.row_in_expert;
  const u32 height = ceil_div(tile.rows, BOX_M) * BOX_M;
  ScaleLoader scales(p, tile, first_row);
  for (u32 k_block = tile.k_begin; k_block < tile.k_end; ++k_block, pipe.advance()) {
    s.empty[pipe.stage].wait(pipe.parity ^ 1);
    MBarrier& full = s.full[pipe.stage];
    if (!SCALED || elect_one_sync()) {
      if (GATHERED) full.arrive(ROW_ARRIVALS - 1 - 32 * SCALED);  // for the idle gathering warps
      full.arrive_expect_tx(K_ATOMS * height * 128);
#pragma unroll 1
      for (u32 top = cta_rank() * BOX_M; top < height; top += CLUSTER * BOX_M) {
#pragma unroll
        for (u32 atom = 0; atom < K_ATOMS; ++atom) {
          const u32 k = k_coordinate<128>(k_block, atom), target = pipe.rows(s, atom) + top * 128;
          if constexpr (CLUSTER > 1) {
            tma_load_multicast(target, map, full, k, first_row + top, (1 << CLUSTER) - 1);
          } else {
            tma_load(target, map, full, k, first_row + top);
          }
        }
      }
    }
    if constexpr (SCALED) {
      scales.load_next(p, tile.in_gemm2, s.scales[pipe.stage]);
      full.cp_async_arrive_noinc();
    }
  }
}

// By the warp that loaded rows. When every CTA's has ended, nothing claims or waits for a tile any
// more, so the last of them zeroes the counters for the next launch.
DEVICE void reset_counters(const Params& p) {
  const u32 lane = threadIdx.x % 32;
  const u32 ended = warp_uniform(lane ? 0 : atom_relaxed_gpu_inc(p.counters + ENDED_CTAS));
  if (ended != gridDim.x - 1) return;
  for (u32 i = lane; i < SCHEDULER_WORDS + p.max_m_blocks; i += 32) p.counters[i] = 0;
}

// HBM idles while the first tiles are claimed and decoded, and they will likely want these bytes.
DEVICE void prefetch_first_weights(const Params& p, u32 first_expert = 0) {
  constexpr u64 ROW_BYTES = u64(HIDDEN) * OPERAND_BYTES * WEIGHT_ATOM_BYTES / 128;
  constexpr u64 EXPERT_BYTES = (Gemm1::GATED ? 2 : 1) * INTERMEDIATE * ROW_BYTES;
  const u64 start = first_expert * EXPERT_BYTES + u64(blockIdx.x) * PREFETCH_BYTES;
  if (PREFETCH_BYTES && start + PREFETCH_BYTES <= p.experts * EXPERT_BYTES) {
    bulk_prefetch_l2(p.gate_up + start, PREFETCH_BYTES, l2_cache_policy(true));
  }
}
