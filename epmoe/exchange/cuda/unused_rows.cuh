// The rank layout shows the window itself, so the rows past each source's T need masking.
//
// With max_tokens=8192 that is 4 MB of stores, which would double the time of a decode step. So a
// combine notes from which row on the masks are still in place, for the very next dispatch alone.
#pragma once
#include "signal.cuh"

namespace exchange {

constexpr u32 SOURCE_PAIRS = MAX_TOKENS * PAIRS;

// By one warp of a combine. `written` says that PyTorch has seen the caller write over the masks.
DEVICE void note_masked_rows(const CommContext& comm, const Epoch& epoch, bool written) {
  const int most = __reduce_max_sync(ALL_LANES, comm.state->tokens_of[lane_id() % WORLD]);
  if (lane_id()) return;
  comm.state->masked_for = epoch.number + 1;
  comm.state->masked_from = written ? MAX_TOKENS : most;
}

// Of each source, for this warp of a dispatch. A kernel of the caller's own that has written a
// whole column shows in the warp's last pairs of a source, which no other warp masks.
DEVICE int rows_to_mask(const CommContext& comm, const Epoch& epoch) {
  const u32 first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
  u32 changed = 0;
  if (first < SOURCE_PAIRS) {
    const u32 last = first + (SOURCE_PAIRS - 1 - first) / stride * stride;
#pragma unroll
    for (int source = 0; source < WORLD; ++source) {
      changed |= ~comm.region<u32>(comm.rank, IDS_OFFSET)[source * SOURCE_PAIRS + last] |
                 comm.region<u32>(comm.rank, WEIGHTS_OFFSET)[source * SOURCE_PAIRS + last];
    }
  }
  const int from = comm.state->masked_from;
  const bool noted = comm.state->masked_for == epoch.number;
  return !__any_sync(ALL_LANES, changed) && noted ? from : MAX_TOKENS;
}

DEVICE void mask_unused_rows(const CommContext& comm, const int* tokens_of, int rows) {
  const u32 first = blockIdx.x * THREADS + threadIdx.x;
  for (u32 pair = first; pair < rows * PAIRS; pair += gridDim.x * THREADS) {
#pragma unroll
    for (int source = 0; source < WORLD; ++source) {
      if (pair < tokens_of[source] * PAIRS) continue;
      comm.region<int>(comm.rank, IDS_OFFSET)[source * SOURCE_PAIRS + pair] = -1;
      comm.region<float>(comm.rank, WEIGHTS_OFFSET)[source * SOURCE_PAIRS + pair] = 0.f;
    }
  }
}

}  // namespace exchange
