// From an expert's row to the (source, token, k) behind it, through the lists that dispatch put.
#pragma once
#include "exchange/cuda/port.cuh"
#include "experts/sm90/pipeline.cuh"

// The pairs that have arrived. An expert's rows are its runs, in the order of the sources.
struct Inbox {
  static constexpr bool CACHED = ExpertPort::RUNS <= CACHED_RUNS;
  using Pair = ExpertPort::Pair;
  struct PairFinder;

  ExpertPort port;
  int2* cache;

  // By the whole CTA. Once weights saturate HBM, each load from global memory takes a microsecond.
  DEVICE void cache_runs() const {
    if (CACHED) {
      for (u32 i = threadIdx.x; i < ExpertPort::RUNS; i += ExpertPort::THREADS)
        cache[i] = port.run(i);
      __syncthreads();
    }
  }

  DEVICE int2 run(u32 source, u32 expert) const {
    const u32 i = ExpertPort::run_index(source, expert);
    return CACHED ? cache[i] : port.run(i);
  }

  // The expert's rows, for the tile scheduler.
  DEVICE int operator()(u32 expert) const {
    int count = 0;
#pragma unroll
    for (u32 source = 0; source < ExpertPort::SOURCES; ++source) count += run(source, expert).x;
    return count;
  }

  DEVICE bool has_rows(u32 expert) const { return port.has_rows(expert); }
  DEVICE void wait_for_rows(u32 expert) const { port.wait_for_rows(expert); }
  DEVICE const u8* rows() const { return port.rows(); }
  DEVICE const float* scales() const { return port.scales(); }
  DEVICE Value* result_row(const Pair& pair) const { return port.result_row(pair); }
};

// Finds the pair behind each row of a tile. Used by a whole warp, with a source's run in each lane.
// The tile's last row stands in for those past it.
struct Inbox::PairFinder {
  ExpertPort port;
  u32 row_in_expert, rows;
  int2 run;

  DEVICE PairFinder(const Inbox& inbox, const Tile& tile)
      : port(inbox.port), row_in_expert(tile.row_in_expert), rows(tile.rows),
        run(inbox.run(lane_id_unhoisted() % ExpertPort::SOURCES, tile.expert)) {}

  DEVICE Pair operator()(u32 row) const {
    u32 source = 0, place = row_in_expert + min(row, rows - 1);
#pragma unroll
    for (u32 earlier = 0; earlier < ExpertPort::SOURCES - 1; ++earlier) {
      const u32 of_earlier = __shfl_sync(ALL_LANES, run.x, earlier);
      if (source == earlier && place >= of_earlier) place -= of_earlier, ++source;
    }
    place += __shfl_sync(ALL_LANES, run.y, source);
    return port.pair(source, place);
  }
};
