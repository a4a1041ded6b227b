// Signal and wait-until. Every dispatch and every combine is one step. Its sending half is cut into
// shares, each of which signals every rank; its receiving half waits for all those signals.
#pragma once
#include "link.cuh"

// The expert layout adds 1. A window that was never signalled holds 0.
enum Call : u32 { RELEASE = 0, DISPATCH = 2, COMBINE = 4 };

// A launch runs either half or both. With OPEN, the next kernel makes no claim and may start early.
enum Halves { SENDING = 1, RECEIVING = 2, OPEN = 4 };

struct Step {
  u64 number;
  bool follows_dispatch;
  bool failed;
};

DEVICE Step current_step(const Link& link) {
  const u64 progress = load_relaxed_system(&link.state->progress[blockIdx.x]);
  return {progress >> 1, bool(progress & 1), load_relaxed_system(&link.state->failure) != 0};
}

// After the wait, when this rank's own signals show that its sending half is over.
DEVICE void advance(const Link& link, const Step& step, bool dispatched) {
  if (blockIdx.x == 0) link.state->sending.reset();
  for (u32 i = blockIdx.x + threadIdx.x * gridDim.x; i < MAX_SIGNALS; i += THREADS * gridDim.x)
    link.state->progress[i] = (step.number + 1) << 1 | dispatched;
}

// A block claims shares until it is told that none is left (gridDim.x or more), and only then
// waits. So no signal depends on a block that waiting ones keep off the GPU. A launch makes exactly
// 2 * gridDim.x claims, which brings the counter back to 0. All of them precede
// let_next_kernel_start(), so the next launch may claim before it waits for this one.
DEVICE u32 claim_share(const Link& link) {
  __shared__ u32 claimed;
  // Not in the first warp, which may be busy signalling.
  if (threadIdx.x == THREADS - 1) claimed = atomicInc(&link.state->claims, 2 * gridDim.x - 1);
  __syncthreads();
  const u32 share = claimed;
  __syncthreads();
  return share;
}

// A notice is a fault above a mask of the ranks at fault.
DEVICE u64 make_notice(u32 fault, u32 ranks) { return u64(fault) << 32 | ranks; }
DEVICE u32 fault_of(u64 notice) { return notice >> 32; }

DEVICE bool closed_in_order(u64 notice, int writer) {
  return notice == make_notice(FAULT_CLOSED, 1u << writer);
}

DEVICE u64 read_notice(const Link& link, int writer) {
  return load_acquire_system(link.region<u64>(link.rank, NOTICES_OFFSET) + writer);
}

// Spins until `arrived()` and returns 0, or returns the notice that ends the wait.
// `astray()` says that the source is making another call at this step.
template <class Arrived, class Astray>
DEVICE u64 wait_until(const Link& link, int source, Arrived arrived, Astray astray) {
  u64 deadline = 0;
  for (u32 polls = 1;; ++polls) {
    if (arrived()) return 0;
    if (polls % 64) continue;
    u64 verdict = 0;
#pragma unroll 1
    for (int writer = 0; writer < WORLD && !verdict; ++writer) {
      const u64 notice = read_notice(link, writer);
      // Two kinds count only for those who lack the writer's own signal: it may have closed in
      // good order, and who is out of step is better judged from the signals.
      const bool minor = closed_in_order(notice, writer) || fault_of(notice) == FAULT_OUT_OF_STEP;
      if (!minor || writer == source) verdict = notice;
      if (arrived()) return 0;
    }
    if (astray()) return make_notice(FAULT_OUT_OF_STEP, 1u << source);
    const u64 now = nanoseconds();
    if (!deadline) deadline = now + link.timeout_ns;
    if (!verdict && now > deadline) verdict = make_notice(FAULT_SILENT, 1u << source);
    if (verdict) return verdict;
  }
}

// Merges the threads' notices. The first failure is kept, shown to the host and passed on, so
// that every rank blames the same culprit and not those who were waiting for it.
__device__ __noinline__ void record_failure(const Link& link, u64 notice) {
  u32 ranks = 0, fault = 0;
#pragma unroll 1
  for (u32 kind = FAULT_SILENT; kind <= FAULT_CLOSED; ++kind)
    if (__syncthreads_or(fault_of(notice) == kind)) fault = kind;
#pragma unroll 1
  for (int rank = 0; rank < WORLD; ++rank)
    if (__syncthreads_or(fault_of(notice) == fault && (notice >> rank & 1))) ranks |= 1u << rank;
  const u64 merged = make_notice(fault, ranks);
  if (threadIdx.x || !fault || atomicCAS(&link.state->failure, 0ull, merged)) return;
  store_relaxed_system(link.failure_on_host, merged);
#pragma unroll 1
  for (int peer = 0; peer < WORLD; ++peer)
    store_release_system(link.region<u64>(peer, NOTICES_OFFSET) + link.rank, merged);
}

// The block's verdict on a wait, and the barrier that extends each thread's acquire to all.
DEVICE bool all_arrived(const Link& link, bool failed_before, u64 notice) {
  if (!__syncthreads_or(failed_before || notice)) return true;
  record_failure(link, notice);
  return false;
}

// One flag for each share of `source`. Two sets take turns, so that a rank that is one
// step ahead does not erase a signal before it is read.
DEVICE u64* flags_of(const Link& link, int owner, int source, const Step& step) {
  const u32 set = step.number & 1;
  return link.region<u64>(owner, SIGNALS_OFFSET) + (source * 2 + set) * MAX_SIGNALS;
}

// The first share's flag. It is written at every step, so the low bits of the number are enough.
// The other flags may rest for any time, and hold all 64.
struct Header {
  u64 word;

  static DEVICE u64 of(const Step& step, u32 call, u32 shares, u32 tokens) {
    return step.number << 33 | u64(call) << 30 | (shares - 1) << 21 | tokens;
  }
  DEVICE bool belongs_to(const Step& step) const { return !((word ^ step.number << 33) >> 33); }
  DEVICE u32 call() const { return word >> 30 & 7; }
  DEVICE u32 shares() const { return (word >> 21 & 511) + 1; }
  DEVICE u32 tokens() const { return word & (1 << 21) - 1; }
};
static_assert(MAX_SIGNALS <= 512 && MAX_TOKENS < 1 << 21);

// A system-scope release costs about a microsecond and several get in each other's way, so a small
// batch is cut into only as many shares as have work for most of a block.
DEVICE u32 shares_for(u32 items, u32 most) {
  constexpr u32 ITEMS = WARPS < 16 ? WARPS : 16;
  return min(most, max(1u, (items + ITEMS - 1) / ITEMS));
}

// Publishes the block's stores, and releases the slots that it has read.
DEVICE void signal_all(const Link& link, const Step& step, u32 call, u32 share, u32 shares,
                       u32 tokens) {
  if (share == 0) link.state->receiving.reset();
  if (__syncthreads_or(step.failed) || threadIdx.x >= WORLD) return;
  const u64 word = share ? step.number : Header::of(step, call, shares, tokens);
  store_release_system(flags_of(link, threadIdx.x, link.rank, step) + share, word);
}

DEVICE bool has_released(const Link& link, int source, const Step& step) {
  return load_acquire_system(link.region<u64>(link.rank, RELEASES_OFFSET) + source) >= step.number;
}

// Waits for every share of every rank, a thread to a flag, and notes each rank's T.
DEVICE bool wait_for_all(const Link& link, const Step& step, u32 call, int* tokens_of) {
  constexpr u32 WATCHERS = WARPS / WORLD * 32;  // for each source
  const int source = warp_id() % WORLD;
  const u64* flags = flags_of(link, link.rank, source, step);
  u64 notice = 0;
  const auto astray = [&] { return call >= COMBINE && has_released(link, source, step); };
  u32 share = warp_id() / WORLD * 32 + lane_id();
  u32 shares = share < WATCHERS ? link.most_shares : 0;
  for (; share < shares && !step.failed && !notice; share += WATCHERS) {
    Header header;
    const u64 start = PROFILE ? nanoseconds() : 0;
    notice = wait_until(link, source, [&] {
      header.word = load_relaxed_system(flags);
      const u64 word = load_acquire_system(flags + share);
      if (share == 0) header.word = word;
      if (header.belongs_to(step)) shares = header.shares();
      return share == 0 ? header.belongs_to(step) : word == step.number || share >= shares;
    }, astray);
    if (share == 0 && !notice) {
      if (header.call() != call) notice = make_notice(FAULT_OUT_OF_STEP, 1u << source);
      tokens_of[source] = header.tokens();
      if (PROFILE && blockIdx.x == 0) link.state->waited_ns[source] += nanoseconds() - start;
    }
  }
  return all_arrived(link, step.failed, notice);
}

// A combine's signals release the dispatch slots. Where there was none, this handshake does.
// Any one block speaks for its rank, so a waiting block never depends on one that has not started.
DEVICE void release_if_uncombined(const Link& link, Step& step) {
  if (!step.follows_dispatch) return;
  u64 notice = 0;
  if (threadIdx.x < WORLD && !step.failed) {
    const int peer = threadIdx.x;
    store_release_system(link.region<u64>(peer, RELEASES_OFFSET) + link.rank, step.number);
    const auto combines = [&] {
      const Header header{load_acquire_system(flags_of(link, link.rank, peer, step))};
      return header.belongs_to(step) && header.call() >= COMBINE;
    };
    notice = wait_until(link, peer, [&] { return has_released(link, peer, step); }, combines);
  }
  step.failed = !all_arrived(link, step.failed, notice);
  step.follows_dispatch = false;
}

// After reading peers' windows. A peer that has failed no longer waits for anyone, so its caller
// may have written over the rows in the meantime.
DEVICE bool peers_stayed(const Link& link) {
  __syncthreads();
  const u64 notice = threadIdx.x < WORLD ? read_notice(link, threadIdx.x) : 0;
  return all_arrived(link, false, closed_in_order(notice, threadIdx.x % WORLD) ? 0 : notice);
}
