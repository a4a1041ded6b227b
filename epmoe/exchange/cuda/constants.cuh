// The compile-time constants of every kernel that takes part in an exchange. `window_constants` in
// plan.py sets each JIT_.
#pragma once
#include "values.cuh"

namespace exchange {

// The config.
using Value = JIT_VALUE;  // of x, y and the result
constexpr int WORLD = JIT_WORLD;
constexpr int EXPERTS = JIT_EXPERTS;  // routed ones, on all ranks
constexpr int TOP_K = JIT_TOP_K;
constexpr int PAIRS = JIT_PAIRS;  // of a token: TOP_K, and one for each shared expert with ranks
constexpr int HIDDEN = JIT_HIDDEN;
constexpr int MAX_TOKENS = JIT_MAX_TOKENS;        // on one rank
constexpr int PAYLOAD_BYTES = JIT_PAYLOAD_BYTES;  // of a value as dispatch moves it
constexpr int SCALES = JIT_SCALES;                // of a quantised row, or 0
constexpr int FP8_GROUP = JIT_FP8_GROUP;          // values that share one scale
constexpr bool REDUCED = JIT_REDUCED;             // the mode of combine; otherwise exact

// The placement.
constexpr int SHARED_RANKS = JIT_SHARED_RANKS;  // the first ranks, which hold only a shared expert
constexpr int MAX_LOCAL_EXPERTS = JIT_MAX_LOCAL_EXPERTS;  // slots of a rank, in any placement
constexpr int MIN_LOCAL_EXPERTS = JIT_MIN_LOCAL_EXPERTS;  // among ranks that have a routed one
constexpr int FIRST_ENTRIES = JIT_FIRST_ENTRIES;          // of a `Placement`: over all its experts
constexpr int HOME_ENTRIES = JIT_HOME_ENTRIES;            // at least WORLD * MAX_LOCAL_EXPERTS

// A dispatch in waves sends a token to a rank in the wave of the first expert there that needs it.
// Wave -1 leaves with the pairs. Each source chooses its number of waves, which may be 0.
constexpr int MAX_WAVES = JIT_MAX_WAVES;
DEVICE int wave_of(u32 local_expert, u32 waves) {
  return local_expert * (waves + 1) / MAX_LOCAL_EXPERTS - 1;
}

// The window's regions, in bytes. window/layout.py has their shapes.
constexpr int MAX_RANKS = JIT_MAX_RANKS;
constexpr int MAX_SIGNALS = JIT_MAX_SIGNALS;  // from one source in one epoch, and so the most CTAs
constexpr u64 SIGNALS_OFFSET = JIT_SIGNALS_OFFSET;
constexpr u64 RELEASES_OFFSET = JIT_RELEASES_OFFSET;
constexpr u64 NOTICES_OFFSET = JIT_NOTICES_OFFSET;
constexpr u64 COUNTS_OFFSET = JIT_COUNTS_OFFSET;
constexpr u64 STARTS_OFFSET = JIT_STARTS_OFFSET;
constexpr u64 IDS_OFFSET = JIT_IDS_OFFSET;
constexpr u64 WEIGHTS_OFFSET = JIT_WEIGHTS_OFFSET;
constexpr u64 POSITIONS_OFFSET = JIT_POSITIONS_OFFSET;
constexpr u64 SORTED_OFFSET = JIT_SORTED_OFFSET;
constexpr u64 SCALES_OFFSET = JIT_SCALES_OFFSET;
constexpr u64 ROWS_OFFSET = JIT_ROWS_OFFSET;
constexpr u64 RETURNS_OFFSET = JIT_RETURNS_OFFSET;

// Why a rank has stopped: `Fault` in faults.py.
constexpr int FAULT_SILENT = JIT_FAULT_SILENT;
constexpr int FAULT_OUT_OF_STEP = JIT_FAULT_OUT_OF_STEP;
constexpr int FAULT_RAISED = JIT_FAULT_RAISED;
constexpr int FAULT_EXCLUDED = JIT_FAULT_EXCLUDED;
constexpr int FAULT_CLOSED = JIT_FAULT_CLOSED;

// The launch.
constexpr int THREADS = JIT_THREADS;
constexpr int WARPS = THREADS / 32;
constexpr bool PROFILE = JIT_PROFILE;  // whether waits are timed

}  // namespace exchange
