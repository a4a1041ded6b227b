// The middle of a round in one launch: dispatch's wait, both GEMMs, and the put of combine.
//
// Rows are read from the window where they arrived. Each result goes to its (token, k) slot in the
// window of the token's owner, and the combine that follows only signals, waits and sums.
#include "../../exchange/cuda/step.cuh"
#include "../../experts/sm90/block.cuh"
#include "gather.cuh"

static_assert(THREADS == BLOCK_THREADS && CLUSTER == 1);

// Returns whether the sources' rows are there.
DEVICE bool wait_for_rows(Shared& s, const Link& link) {
  // The dispatch has waited for the kernel that last changed the step, so this may come first.
  const Step step = current_step(link);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!wait_for_all(link, step, DISPATCH + 1, reinterpret_cast<int*>(s.staging))) return false;
  advance(link, step, true);
  return true;
}

// A world of one has no signal to wait for, and its whole round is one step. If it gives `choices`,
// only the rows wait for the dispatch, and the weights are on their way meanwhile.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    fused_experts(const __grid_constant__ Maps maps, const __grid_constant__ Arguments a,
                  const __grid_constant__ Link link, const Choices choices) {
  const bool ahead = WORLD == 1 && choices.ids;
  u32 ticket = ahead ? take_ticket(a) : NO_TICKET;
  const u32 id = ahead ? choices.of_this_thread() : 0;
  if (threadIdx.x == THREADS - 1 && !ahead) prefetch_first_weights(a);
  Shared& s = prepare_block(maps);
  Inbox inbox = {link, s.runs};
  if (ahead) {
    const u32 lowest = __reduce_min_sync(ALL_LANES, id);
    if (lane_id() == 0) prefetch_first_weights(a, lowest);
    choices.count(s, id);
  } else {
    if (WORLD == 1) wait_for_previous_kernel();
    if (WORLD == 1 || wait_for_rows(s, link)) ticket = take_ticket(a);
    inbox.keep_runs();
  }
  run_block(s, maps, a, inbox, ticket, [&](u32 which, Ring& ring) {
    if (WORLD == 1) wait_for_previous_kernel(), let_next_kernel_start();
    return gather(s, a, inbox, which, ring);
  });
}
