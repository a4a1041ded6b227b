// Dispatch: send and count, signal, wait, then cumsum and receive.
#include "count.cuh"
#include "expand.cuh"
#include "send.cuh"

DEVICE bool overlaps(const DispatchInput& in, const DispatchOutput& out) {
  return in.x < out.expand_x + out.capacity * PAYLOAD_VECTORS &&
         out.expand_x < in.x + u64(in.tokens) * PAYLOAD_VECTORS;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    dispatch(const __grid_constant__ Link link, int halves,
             const __grid_constant__ DispatchInput in, const __grid_constant__ DispatchOutput out) {
  __shared__ union {
    Counter counter;
    FirstRows first_rows;
  } scratch;
  __shared__ int tokens_of[WORLD];
  constexpr u32 CALL = DISPATCH + EXPERT_LAYOUT;

  // When one launch runs both halves, a rank expands its own plain rows straight from x.
  const uint4* own_rows = nullptr;
  if (EXPERT_LAYOUT && !SCALES && halves == (SENDING | RECEIVING) && !overlaps(in, out))
    own_rows = in.x;

  u32 share = halves & SENDING ? claim_share(link) : gridDim.x;
  wait_for_previous_kernel();
  if (halves & OPEN) let_next_kernel_start();
  Step step = current_step(link);
  // In the expert layout one more share counts.
  const u32 senders = shares_for(items_to_send(in), gridDim.x - EXPERT_LAYOUT);
  const u32 shares = senders + EXPERT_LAYOUT;
  for (; share < gridDim.x; share = claim_share(link)) {
    if (share >= shares) continue;
    if (EXPERT_LAYOUT && share == senders) {
      scratch.counter.tally(link, in);
      release_if_uncombined(link, step);
      scratch.counter.put(link, in, step.failed);
    } else {
      send_rows(link, in, step, share, senders, own_rows ? 1u << link.rank : 0);
    }
    signal_all(link, step, CALL, share, shares, in.tokens);
  }
  let_next_kernel_start();
  if (!(halves & RECEIVING)) return;

  if (!wait_for_all(link, step, CALL, tokens_of)) return poison_results(link, out, step.failed);
  advance(link, step, true);
  if (blockIdx.x == 0 && threadIdx.x < WORLD)
    link.state->tokens_of[threadIdx.x] = tokens_of[threadIdx.x];
  if (EXPERT_LAYOUT) {
    expand(link, out, own_rows, tokens_of, scratch.first_rows);
  } else {
    mask_unused_rows(link, tokens_of);
  }
}
