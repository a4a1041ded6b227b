// All that an experts' kernel may know of the exchange. port.py is its host side.
//
// Such a kernel is dispatch's receiving half and an exact combine's put. It sends no signal: the
// combine behind it has waited for it, so that kernel's system-scope release covers its stores.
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

  // In shared memory, for the length of the kernel.
  struct Progress {
    u64 epoch;
    int tokens[SOURCES];
    int waves[SOURCES];
    int landed[SOURCES];  // those that are known to have landed
  };

  const CommContext& comm;
  Progress& progress;
  exchange::Value* results;  // for a reduced combine: [source, token, k], in this rank's own memory

  // By every thread of every CTA, in place of pdl_wait() and pdl_launch_dependents(). Returns
  // whether all sources' pairs have arrived. `beside_waves` says that the kernel before this one is
  // waves.cu. Its first signal then stands for all that came before, and `leave` waits for its end.
  DEVICE bool wait_for_dispatch(bool beside_waves) const {
    // May precede pdl_wait(): dispatch has waited for the last kernel that changed the epoch.
    const exchange::Epoch epoch = exchange::current_epoch(comm);
    if (threadIdx.x < SOURCES) progress.waves[threadIdx.x] = progress.landed[threadIdx.x] = 0;
    __syncthreads();
    if (!beside_waves) pdl_wait();
    pdl_launch_dependents();
    if (threadIdx.x == 0) progress.epoch = epoch.number;
    if (!wait_for_all(comm, epoch, exchange::DISPATCH + 1, progress.tokens, progress.waves))
      return false;
    exchange::advance(comm, epoch, true);
    if (exchange::REDUCED) exchange::keep_token_counts(comm, progress.tokens);
    return true;
  }

  // By one warp, always the same, with a source in each lane.
  DEVICE bool has_rows(u32 expert) const {
    const u32 source = lane_id_unhoisted();
    const bool landed = source >= SOURCES || has_landed(source, expert);
    __syncwarp();  // passes each lane's acquire on to the one that posts the tile
    return __all_sync(ALL_LANES, landed);
  }

  // Likewise. If the wait fails the rows hold anything, and the combine that follows gives NaN.
  DEVICE void wait_for_rows(u32 expert) const {
    const u32 source = lane_id_unhoisted();
    if (source < SOURCES) {
      const auto landed = [&] { return has_landed(source, expert); };
      if (const u64 notice = exchange::wait_until(comm, source, landed, [] { return false; })) {
        exchange::publish_failure(comm, notice);
        progress.landed[source] = exchange::MAX_WAVES;
      }
    }
    __syncwarp();
  }

  // A wave's signal vouches for the earlier ones, so the last spares every further look.
  DEVICE bool has_landed(u32 source, u32 expert) const {
    const int waves = progress.waves[source], wave = exchange::wave_of(expert, waves);
    int& known = progress.landed[source];
    const u64* flags = exchange::flags_from(comm, source, progress.epoch) + 1;
#pragma unroll
    for (u32 look = 0; look < 2; ++look) {
      const int which = look ? wave : waves - 1;
      if (known <= wave && ld_acquire_sys(flags + which) == progress.epoch) known = which + 1;
    }
    return known > wave;
  }

  DEVICE void leave() const { pdl_wait(); }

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

  // For an exact combine, in the token's owner's window, whose dispatch signal has released it.
  DEVICE exchange::Value* result_row(const Pair& pair) const {
    constexpr u32 PAIRS = exchange::MAX_TOKENS * exchange::PAIRS;
    if (exchange::REDUCED)
      return results + u64(pair.source * PAIRS + pair.number) * exchange::HIDDEN;
    return comm.region<exchange::Value>(pair.source, exchange::RETURNS_OFFSET) +
           u64(pair.number) * exchange::HIDDEN;
  }
};
