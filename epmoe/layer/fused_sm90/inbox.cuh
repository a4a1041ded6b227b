// From an expert's row to the (source, token, k) behind it, through the lists that dispatch put.
#pragma once
#include "../../exchange/cuda/link.cuh"
#include "../../experts/sm90/pipeline.cuh"

constexpr u32 PAIRS_OF_SOURCE = MAX_TOKENS * PAIRS;

// The router's ids, where those are known to be all the pairs that come, and their local experts.
struct Choices {
  const u32* ids;  // unsigned, so that a masked or bad one comes after every expert
  u32 pairs;

  // The dispatch has waited for the router, and only then let this kernel start.
  DEVICE u32 of_this_thread() const {
    return threadIdx.x < pairs ? load_relaxed(ids + threadIdx.x) : EXPERTS;
  }

  // By the whole block. Finds the runs that the dispatch is about to write.
  DEVICE void count(Shared& s, u32 id) const {
    reinterpret_cast<u32*>(s.staging)[threadIdx.x] = id;
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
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

// The pairs that the ranks have sent. An expert's rows are theirs in the order of the ranks.
struct Inbox {
  static constexpr u32 RUNS = WORLD * MOST_LOCAL;
  const Link& link;
  int2* kept;

  // A run is one source's pairs for one expert: their number, and their start in `sorted`.
  DEVICE int2 read_run(u32 run) const {
    return {link.region<int>(link.rank, COUNTS_OFFSET)[run],
            link.region<int>(link.rank, STARTS_OFFSET)[run]};
  }

  // By the whole block. While weights stream, each load from global memory takes a microsecond.
  DEVICE void keep_runs() const {
    if (RUNS <= KEPT_RUNS) {
      for (u32 run = threadIdx.x; run < RUNS; run += THREADS) kept[run] = read_run(run);
      __syncthreads();
    }
  }

  DEVICE int2 run(u32 source, u32 expert) const {
    const u32 number = source * MOST_LOCAL + expert;
    return RUNS <= KEPT_RUNS ? kept[number] : read_run(number);
  }

  DEVICE int operator()(u32 expert) const {
    int rows = 0;
#pragma unroll
    for (u32 source = 0; source < WORLD; ++source) rows += run(source, expert).x;
    return rows;
  }
};

struct Pair {
  u32 source, number;  // token * PAIRS + k
};

// Finds the pair behind each row of a tile. Used by a whole warp, with a source in each lane.
// The tile's last row stands in for those past it.
struct Finder {
  const Link& link;
  u32 top, rows;
  int2 run;

  DEVICE Finder(const Inbox& inbox, const Tile& tile)
      : link(inbox.link), top(tile.top), rows(tile.rows),
        run(inbox.run(lane_id() % WORLD, tile.expert)) {}

  DEVICE Pair operator()(u32 row) const {
    u32 source = 0, place = top + min(row, rows - 1);
#pragma unroll
    for (u32 earlier = 0; earlier < WORLD - 1; ++earlier) {
      const u32 of_earlier = __shfl_sync(ALL_LANES, run.x, earlier);
      if (source == earlier && place >= of_earlier) place -= of_earlier, ++source;
    }
    place += __shfl_sync(ALL_LANES, run.y, source);
    // The limits matter only in a block whose own wait has failed, and whose results nobody reads.
    const u32* sorted = link.region<u32>(link.rank, SORTED_OFFSET) + source * PAIRS_OF_SOURCE;
    return {source, min(sorted[min(place, PAIRS_OF_SOURCE - 1)], PAIRS_OF_SOURCE - 1)};
  }
};
