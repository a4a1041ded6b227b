// A wait on its own, in one CTA. The kernel behind it finds its own wait already over, and so
// never holds the whole GPU while it depends on a peer.
// Its constants are those of constants.cuh.
#include "signal.cuh"

using namespace exchange;

extern "C" __global__ void __launch_bounds__(THREADS)
    gate(const __grid_constant__ CommContext comm, int call) {
  __shared__ int tokens_of[WORLD];
  pdl_wait();
  Epoch epoch = current_epoch(comm);
  if (call == RELEASE) {
    release_if_uncombined(comm, epoch);
  } else {
    wait_for_all(comm, epoch, call, tokens_of);
  }
  pdl_launch_dependents();
}
