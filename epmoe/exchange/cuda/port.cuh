// All that an experts' kernel may know of the exchange. port.py is its host side.
//
// Such a kernel is dispatch's receiving half and combine's put. It sends no signal: the combine
// behind it has waited for it, so that kernel's system-scope release covers its stores.
#pragma once
#include "signal.cuh"

using exchange::CommContext;

struct ExpertPort {
  static constexpr int SOURCES = exchange::WORLD, EXPERTS = exchange::EXPERTS;
  static constexpr int THREADS = exchange::THREADS;  // of the CTA that waits
  static constexpr u32 RUNS = SOURCES * exchange::MAX_LOCAL_EXPERTS;

  struct Pair {
    u32 source, number;  // token * PAIRS + k

    // Of the token's row in `rows()`, and of its scales in `scales()`.
    DEVICE u32 slot() const { return source * exchange::MAX_TOKENS + number / exchange::PAIRS; }
  };

  const CommContext& comm;

  // By every thread of every CTA, in place of pdl_wait() and pdl_launch_dependents(). Returns
  // whether all sources have arrived. `scratch` is SOURCES words of shared memory.
  DEVICE bool wait_for_dispatch(int* scratch) const {
    // May precede pdl_wait(): dispatch has waited for the last kernel that changed the epoch.
    const exchange::Epoch epoch = exchange::current_epoch(comm);
    pdl_wait();
    pdl_launch_dependents();
    if (!exchange::wait_for_all(comm, epoch, exchange::DISPATCH + 1, scratch)) return false;
    exchange::advance(comm, epoch, true);
    return true;
  }

  // A run is one source's pairs for one local expert.
  static DEVICE u32 run_index(u32 source, u32 expert) {
    return source * exchange::MAX_LOCAL_EXPERTS + expert;
  }

  // The number of its pairs, and the place of the first among the source's pairs.
  DEVICE int2 run(u32 index) const {
    return {comm.region<int>(comm.rank, exchange::COUNTS_OFFSET)[index],
            comm.region<int>(comm.rank, exchange::STARTS_OFFSET)[index]};
  }

  // The clamps matter only after a failed wait, when the lists may hold anything.
  DEVICE Pair pair(u32 source, u32 place) const {
    constexpr u32 PAIRS = exchange::MAX_TOKENS * exchange::PAIRS;
    const u32* sorted = comm.region<u32>(comm.rank, exchange::SORTED_OFFSET) + source * PAIRS;
    return {source, min(sorted[min(place, PAIRS - 1)], PAIRS - 1)};
  }

  DEVICE const u8* rows() const { return comm.region<u8>(comm.rank, exchange::ROWS_OFFSET); }

  DEVICE const float* scales() const {
    return comm.region<float>(comm.rank, exchange::SCALES_OFFSET);
  }

  // In the window of the token's owner, whose dispatch signal has released it.
  DEVICE exchange::Value* result_row(const Pair& pair) const {
    return comm.region<exchange::Value>(pair.source, exchange::RETURNS_OFFSET) +
           u64(pair.number) * exchange::HIDDEN;
  }
};
