// Zeroes the FFN's new counters. Unlike a memset, it lets the launches around it overlap.
#include "ptx.cuh"

extern "C" __global__ void clear_counters(u32* counters, u32 size) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (u32 i = threadIdx.x; i < size; i += blockDim.x) counters[i] = 0;
}
