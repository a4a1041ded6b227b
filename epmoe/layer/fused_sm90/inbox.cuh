// From an expert's row to the (source, token, k) behind it, through the lists that dispatch put.
#pragma once
#include "exchange/cuda/port.cuh"
#include "experts/sm90/pipeline.cuh"

// The router's ids, given only on one rank, and where they are all the pairs that dispatch sends.
// A CTA that counts them itself can start on its weights before dispatch has ended.
struct RouterIds {
  const u32* ids;  // unsigned, so that a masked or bad one sorts after every expert
  u32 pairs;

  // Needs no pdl_wait(): dispatch waited for the router before it let this kernel launch.
  DEVICE u32 of_this_thread() const {
    return threadIdx.x < pairs ? ld_relaxed_gpu(ids + threadIdx.x) : ExpertPort::EXPERTS;
  }

  // By the whole CTA. Caches the runs that dispatch is about to write.
  DEVICE void count(SharedStorage& s, u32 id) const {
    reinterpret_cast<u32*>(s.staging)[threadIdx.x] = id;
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < ExpertPort::EXPERTS; expert += ExpertPort::THREADS) {
      int2 run = {};
#pragma unroll 4
      for (u32 i = 0; 4 * i < pairs; ++i) {
        const uint4 four = reinterpret_cast<const uint4*>(s.staging)[i];
        run.x += (four.x == expert) + (four.y == expert) + (four.z == expert) + (four.w == expert);
        run.y += (four.x < expert) + (four.y < expert) + (four.z < expert) + (four.w < expert);
      }
      s.runs[expert] = run;
    }
    __syncthreads();
  }
};

// The pairs that have arrived. An expert's rows are its runs, in the order of the sources.
struct Inbox {
  static constexpr bool CACHED = ExpertPort::RUNS <= CACHED_RUNS;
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
    int rows = 0;
#pragma unroll
    for (u32 source = 0; source < ExpertPort::SOURCES; ++source) rows += run(source, expert).x;
    return rows;
  }
};

// Finds the pair behind each row of a tile. Used by a whole warp, with a source's run in each lane.
// The tile's last row stands in for those past it.
struct PairFinder {
  ExpertPort port;
  u32 row_in_expert, rows;
  int2 run;

  DEVICE PairFinder(const Inbox& inbox, const Tile& tile)
      : port(inbox.port), row_in_expert(tile.row_in_expert), rows(tile.rows),
        run(inbox.run(lane_id() % ExpertPort::SOURCES, tile.expert)) {}

  DEVICE ExpertPort::Pair operator()(u32 row) const {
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
