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

// A thread of a dispatch masks the same pairs of each source.
DEVICE u32 first_own_pair() { return blockIdx.x * THREADS + threadIdx.x; }
DEVICE u32 own_pair_stride() { return gridDim.x * THREADS; }

// A kernel of the caller's own that has written a whole column shows in the last of them. This may
// precede pdl_wait(): it counts only after a combine, which has waited for such a kernel.
DEVICE bool masks_have_changed(const CommContext& comm) {
  const u32 first = first_own_pair(), stride = own_pair_stride();
  if (first >= SOURCE_PAIRS) return false;
  u32 changed = 0, pair = first + (SOURCE_PAIRS - 1 - first) / stride * stride;
#pragma unroll
  for (int source = 0; source < WORLD; ++source, pair += SOURCE_PAIRS) {
    changed |= ~__ldcg(comm.region<u32>(comm.rank, IDS_OFFSET) + pair) |
               __ldcg(comm.region<u32>(comm.rank, WEIGHTS_OFFSET) + pair);
  }
  return changed;
}

// Of each source, for this warp. Its loads are in flight together with the epoch's.
DEVICE int rows_to_mask(const CommContext& comm, const Epoch& epoch, bool changed) {
  const int from = comm.state->masked_from;
  const bool noted = comm.state->masked_for == epoch.number;
  return __all_sync(ALL_LANES, noted && !changed) ? from : MAX_TOKENS;
}

DEVICE void mask_unused_rows(const CommContext& comm, const int* tokens_of, int rows) {
  for (u32 pair = first_own_pair(); pair < rows * PAIRS; pair += own_pair_stride()) {
#pragma unroll
    for (int source = 0; source < WORLD; ++source) {
      if (pair < tokens_of[source] * PAIRS) continue;
      comm.region<int>(comm.rank, IDS_OFFSET)[source * SOURCE_PAIRS + pair] = -1;
      comm.region<float>(comm.rank, WEIGHTS_OFFSET)[source * SOURCE_PAIRS + pair] = 0.f;
    }
  }
}

}  // namespace exchange
