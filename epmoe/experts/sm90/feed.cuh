// The jobs around the consumers: schedule (in the first block of a cluster), load weights, load
// rows, and publish finished tiles of the first GEMM.
#pragma once
#include "pipeline.cuh"

// Tensor maps describe pairs of bytes, so that FP8 needs no coordinates of its own.
DEVICE u32 slab_start(u32 step, u32 slab) { return (step * SLABS + slab) * 64; }

DEVICE bool has_rows(u32 finished) { return finished == First::TICKETS_PER_ROW_TILE * CLUSTER; }

// By one lane. A release waits for the stores before it, which the consumers have no time for.
// Returns false if the tile is not of the first GEMM, as is then no later one.
DEVICE bool publish_tile(Shared& s, const Arguments& a, u32 n) {
  const Tile tile = nth_tile(s, n);
  if (!tile.rows || tile.second) return false;
  s.stored.wait(n % 2);
  fence_tensor_copies();
  add_release(finished_tiles(a, tile));
  s.published.arrive();
  return true;
}

constexpr u32 NO_TICKET = ~0u;

// Any thread may call this; the scheduler's first lane gets the ticket.
DEVICE u32 take_ticket(const Arguments& a) {
  const bool takes = threadIdx.x == 128 * CONSUMERS && block_rank() == 0;
  return takes ? fetch_and_increment(a.counters + NEXT_TICKET) : NO_TICKET;
}

template <class Counts>
DEVICE void schedule_tiles(Shared& s, const Arguments& a, Counts counts, u32 ticket) {
  const u32 lane = threadIdx.x % 32;
  Schedule schedule(counts, a.experts, a.capacity, a.band);
  const u32 stage_bytes = SLABS * slab_bytes(schedule.tallest * BOX_ROWS);
  const u32 stages = min(PIPELINE_BYTES / stage_bytes, MAX_STAGES);
  for (u32 n = 0;; ++n) {
    Tile tile = schedule.tile(uniform(ticket));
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
      if (GATHERED && n) publish_tile(s, a, n - 1);  // no other warp is free for it
    }
    if (!tile.rows) return;
    // A cluster that cannot start its tile yet leaves the next one to others.
    if (tile.second) spin_until([&] { return has_rows(load_relaxed(finished_tiles(a, tile))); });
    s.tile_wanted.wait(n % 2);
    ticket = take_ticket(a);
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
        const u32 k = slab_start(step, slab), target = ring.weights(s, slab);
        if (!First::GATED || tile.second) {
          const TensorMap& map = tile.second ? down : gate_up;
          copy_box(target, map, full, k, column * WEIGHT_ROWS, tile.expert, policy);
        } else if constexpr (FP8) {  // a block of the gate, then that of up
          copy_box(target, gate_up, full, k, column * 128, 2 * tile.expert, policy);
        } else {
          copy_box(target, gate_up, full, k, 0, 0, column * WEIGHT_ROWS / 16, tile.expert, policy);
        }
      }
      if (step == ask_at) s.tile_wanted.arrive();
    }
  }
}

// The scale of the first step, for one of a tile's two blocks of weights.
template <class G> DEVICE u64 weight_scales_of(const Tile& tile, u32 block) {
  constexpr u32 HEIGHT = ceil_div(G::WIDTH, 128);
  const u32 column = tile.column * CLUSTER + block_rank();
  const u64 matrix = G::GATED ? 2 * tile.expert + block : tile.expert;
  return (matrix * HEIGHT + min(G::GATED ? column : 2 * column + block, HEIGHT - 1)) * G::STEPS;
}

// Copies the scales of a tile's steps. Used by a whole warp.
struct ScaleLoader {
  const float *weights, *rows;
  u32 row_count;

  DEVICE ScaleLoader(const Arguments& a, const Tile& tile, u32 first_row) {
    const u32 lane = threadIdx.x % 32;
    weights = tile.second ? a.second_scales + weight_scales_of<Second>(tile, lane % 2)
                          : a.first_scales + weight_scales_of<First>(tile, lane % 2);
    rows = tile.second ? a.inner_scales + first_row + lane
                       : a.x_scales + u64(first_row + lane) * First::STEPS;
    row_count = tile.rows;
  }

  DEVICE void load_step(const Arguments& a, bool second, StageScales& target) {
    const u32 lane = threadIdx.x % 32;
    if (lane < 2) copy_float(target.weights + lane, weights);
#pragma unroll
    for (u32 top = 0; top < TILE_ROWS; top += 32) {
      const float* source = rows + (second ? top : top * First::STEPS);
      if (top + lane < row_count) copy_float(target.rows + top + lane, source);
    }
    ++weights, rows += second ? a.capacity : 1;
  }
};

// By one lane, or in FP8 by a whole warp. The last box may reach into another expert's rows, or
// rows that hold anything. Each row makes sums of its own, and theirs are never written.
DEVICE void load_rows(Shared& s, const Arguments& a, const TensorMap& x, const TensorMap& inner,
                      u32 first_tile, Ring ring) {
  for (u32 n = first_tile;; ++n) {
    const Tile tile = nth_tile(s, n);
    if (!tile.rows) break;
    if (tile.second) {
      spin_until([&] { return has_rows(load_acquire(finished_tiles(a, tile))); });
      fence_tensor_copies();
    }
    const TensorMap& map = tile.second ? inner : x;
    const u32 first_row = tile.second || a.counts ? tile.first_row : tile.top;
    const u32 height = ceil_div(tile.rows, BOX_ROWS) * BOX_ROWS;
    ScaleLoader scales(a, tile, first_row);
    for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
      s.empty[ring.stage].wait(ring.parity ^ 1);
      Barrier& full = s.full[ring.stage];
      if (!FP8 || elect_one_lane()) {
        if (GATHERED) full.arrive_for(ROW_ARRIVALS - 1 - 32 * FP8);
        full.arrive_expecting(SLABS * height * 128);
#pragma unroll 1
        for (u32 top = block_rank() * BOX_ROWS; top < height; top += CLUSTER * BOX_ROWS) {
#pragma unroll
          for (u32 slab = 0; slab < SLABS; ++slab) {
            const u32 k = slab_start(step, slab), target = ring.rows(s, slab) + top * 128;
            if constexpr (CLUSTER > 1) {
              multicast_box(target, map, full, k, first_row + top, (1 << CLUSTER) - 1);
            } else {
              copy_box(target, map, full, k, first_row + top);
            }
          }
        }
      }
      if constexpr (FP8) {
        scales.load_step(a, tile.second, s.scales[ring.stage]);
        full.arrive_after_copies();
      }
    }
  }
  if constexpr (FP8 || GATHERED) finish_copies();
}

// By the warp that loaded rows. Once all of those are done, nobody uses a ticket or waits for a
// tile any more, so the last one can make the counters ready for the next launch.
DEVICE void reset_counters(const Arguments& a) {
  const u32 lane = threadIdx.x % 32;
  const u32 ended = uniform(lane ? 0 : fetch_and_increment(a.counters + ENDED_BLOCKS));
  if (ended != gridDim.x - 1) return;
  for (u32 i = lane; i < TICKET_WORDS + a.max_row_tiles; i += 32) a.counters[i] = 0;
}

// Memory is idle until the first tickets are decoded, and those are likely to want these bytes.
DEVICE void prefetch_first_weights(const Arguments& a, u32 first_expert = 0) {
  constexpr u64 EXPERT_BYTES = u64(First::GATED ? 2 : 1) * INNER * HIDDEN * OPERAND_BYTES;
  const u64 start = first_expert * EXPERT_BYTES + u64(blockIdx.x) * PREFETCH_BYTES;
  if (PREFETCH_BYTES && start + PREFETCH_BYTES <= a.experts * EXPERT_BYTES) {
    prefetch_into_l2(a.gate_up + start, PREFETCH_BYTES, cache_policy(true));
  }
}
