// Zeroes the FFN's new counters. Unlike a memset, it keeps the chain of PDL launches whole.
#include "ptx.cuh"

extern "C" __global__ void clear_counters(u32* counters, u32 size) {
  pdl_wait();
  pdl_launch_dependents();
  for (u32 i = threadIdx.x; i < size; i += blockDim.x) counters[i] = 0;
}
