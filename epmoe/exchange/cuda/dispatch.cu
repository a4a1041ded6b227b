// Dispatch: send and count, signal, wait, then cumsum and receive.
//
// All warps of a CTA have the same role. In the sending half a CTA claims chunks: each sends rows,
// but for a few that count. In the receiving half every CTA waits for all ranks, then expands rows.
#include "constants.cuh"

constexpr bool EXPERT_LAYOUT = JIT_EXPERT_LAYOUT;  // otherwise the rank layout
constexpr int QUANTIZE = JIT_QUANTIZE;             // a `Quantization`, done while sending
constexpr int SEND_UNROLL = JIT_SEND_UNROLL;       // 16-byte loads in flight for each lane
constexpr int RECEIVE_UNROLL = JIT_RECEIVE_UNROLL;
constexpr int CTAS_PER_SM = JIT_CTAS_PER_SM;

#include "count.cuh"
#include "expand.cuh"
#include "send.cuh"
#include "unused_rows.cuh"

using namespace exchange;

DEVICE bool overlaps(const DispatchInput& input, const DispatchOutput& out) {
  return input.x < out.expand_x + out.capacity * PAYLOAD_VECTORS &&
         out.expand_x < input.x + u64(input.tokens) * PAYLOAD_VECTORS;
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    dispatch(const __grid_constant__ CommContext comm, int halves,
             const __grid_constant__ DispatchInput input,
             const __grid_constant__ DispatchOutput out) {
  __shared__ union {
    Counter counter;
    FirstRows first_rows;
  } scratch;
  __shared__ int tokens_of[WORLD];
  constexpr u32 CALL = DISPATCH + EXPERT_LAYOUT;

  // When one launch runs both halves, a rank expands its own plain rows straight from x.
  const uint4* own_rows = nullptr;
  if (EXPERT_LAYOUT && !SCALES && halves == (SENDING | RECEIVING) && !overlaps(input, out))
    own_rows = input.x;

  const bool changed = !EXPERT_LAYOUT && masks_have_changed(comm);
  if (halves & SENDING) cache_placement(input);  // claim_chunk has the barrier
  u32 chunk = halves & SENDING ? claim_chunk(comm) : gridDim.x;
  pdl_wait();
  if (halves & OPEN) pdl_launch_dependents();
  Epoch epoch = current_epoch(comm);
  const int stale_rows = EXPERT_LAYOUT ? 0 : rows_to_mask(comm, epoch, changed);
  const bool in_waves = EXPERT_LAYOUT && input.waves;
  const u32 counters = EXPERT_LAYOUT ? parts_for(input.tokens, gridDim.x) : 0;
  const u32 senders = chunks_for(items_to_send(input), gridDim.x - counters);
  const u32 chunks = senders + counters;
  for (; chunk < gridDim.x; chunk = claim_chunk(comm)) {
    if (chunk >= chunks) continue;
    if (EXPERT_LAYOUT && chunk >= senders) {
      const TokenRange part = TokenRange{0, input.tokens}.part(chunk - senders, counters);
      scratch.counter.tally(comm, input, part);
      release_if_uncombined(comm, epoch);
      scratch.counter.put(comm, input, part, epoch.failed);
    } else {
      send_rows(comm, input, epoch, chunk, senders, u32(!!own_rows) << comm.rank);
    }
    if (!in_waves) signal_all(comm, epoch, CALL, chunk, chunks, input.tokens);
  }
  pdl_launch_dependents();
  if (!(halves & RECEIVING)) return;

  if (!wait_for_all(comm, epoch, CALL, tokens_of)) return poison_results(comm, out, epoch.failed);
  advance(comm, epoch, true);
  keep_token_counts(comm, tokens_of);
  if (EXPERT_LAYOUT) {
    expand(comm, out, own_rows, tokens_of, scratch.first_rows);
  } else {
    mask_unused_rows(comm, tokens_of, stale_rows);
  }
}
