// A bounded wait within one launch.
#pragma once
#include "ptx.cuh"

// In seconds, roughly. A kernel whose CTAs may wait for a peer adds that wait's own deadline.
#ifndef SPIN_LIMIT
#define SPIN_LIMIT 60
#endif

// For waits on CTAs of the same launch that are already running. Only a defect can make one last,
// so it then traps.
template <class Done> DEVICE void spin_until(Done done) {
  if (done()) return;
  const u32 start = globaltimer() >> 30;
  while (!done()) {
    if (u32(globaltimer() >> 30) - start > SPIN_LIMIT) __trap();
  }
}
