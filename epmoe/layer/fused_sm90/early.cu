// Finds the sources whose rows have arrived, so that the experts need not idle for a late one.
//
// It waits for all of them, but no longer than `patience_ns`. A fault is not its business: the
// launch for the late sources waits for every rank with the exchange's deadline.
#include "../../exchange/cuda/step.cuh"

static_assert(THREADS == 32 * WORLD);

// By a whole warp.
DEVICE bool has_dispatched(const Link& link, int source, const Step& step) {
  const u64* flags = flags_of(link, link.rank, source, step);
  const Header header{__shfl_sync(ALL_LANES, load_acquire_system(flags), 0)};
  if (!header.belongs_to(step) || header.call() != DISPATCH + 1) return false;
  bool complete = true;
  for (u32 share = 1 + lane_id(); share < header.shares(); share += 32)
    complete &= load_acquire_system(flags + share) == step.number;
  return __all_sync(ALL_LANES, complete);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    find_early_sources(const __grid_constant__ Link link, u64 patience_ns) {
  __shared__ u32 found;
  if (threadIdx.x == 0) found = 0;
  wait_for_previous_kernel();
  __syncthreads();
  const Step step = current_step(link);
  const u64 deadline = nanoseconds() + patience_ns;
  bool arrived;
  do {
    arrived = has_dispatched(link, warp_id(), step);
  } while (!arrived && __all_sync(ALL_LANES, !step.failed && nanoseconds() < deadline));
  if (arrived && lane_id() == 0) atomicOr(&found, 1u << warp_id());
  __syncthreads();
  let_next_kernel_start();
  if (threadIdx.x) return;
  // After a combine in the rank layout, a late source may still be pulling from this rank's
  // `returns`, which the experts would overwrite.
  const Header last{load_relaxed_system(flags_of(link, link.rank, link.rank, {step.number - 1}))};
  const bool in_use = last.call() == COMBINE && found != (1u << WORLD) - 1;
  link.state->early_sources = step.failed || in_use ? 0 : found;
}
