// A wait on its own, in one block. The kernel behind it finds its own wait already over, and so
// never holds the whole GPU while it depends on a peer.
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gate(const __grid_constant__ Link link, int call) {
  __shared__ int tokens_of[WORLD];
  wait_for_previous_kernel();
  Step step = current_step(link);
  if (call == RELEASE) {
    release_if_uncombined(link, step);
  } else {
    wait_for_all(link, step, call, tokens_of);
  }
  let_next_kernel_start();
}
