// Signal and wait-until. Every dispatch and every combine is one step: a sending kernel whose
// blocks each signal every rank, then a receiving kernel that waits for all those signals.
#pragma once
#include "link.cuh"

// The expert layout adds 1. A window that was never signalled holds 0.
enum Call : u32 { RELEASE = 0, DISPATCH = 2, COMBINE = 4 };

struct Step {
  u64 number;
  bool follows_dispatch;
  bool failed;
};

DEVICE Step current_step(const Link& link) {
  const u64 progress = load_relaxed_system(&link.state->progress[blockIdx.x]);
  return {progress >> 1, bool(progress & 1), load_relaxed_system(&link.state->failure) != 0};
}

// Only after the wait: this rank's own signals show that its sending blocks have read theirs.
DEVICE void advance(const Link& link, const Step& step, bool dispatched) {
  for (u32 i = blockIdx.x + threadIdx.x * gridDim.x; i < MAX_SIGNALS; i += THREADS * gridDim.x)
    link.state->progress[i] = (step.number + 1) << 1 | dispatched;
}

// A notice is a fault above a mask of the ranks at fault.
DEVICE u64 make_notice(u32 fault, u32 ranks) { return u64(fault) << 32 | ranks; }
DEVICE u32 fault_of(u64 notice) { return notice >> 32; }

DEVICE u64 read_notice(const Link& link, int writer) {
  return load_acquire_system(link.region<u64>(link.rank, NOTICES_OFFSET) + writer);
}

// Spins until `arrived(word)` and returns 0, or returns the notice that ends the wait.
template <class Arrived>
DEVICE u64 wait_until(const Link& link, const u64* flag, int source, u64& word, Arrived arrived) {
  u64 deadline = 0;
  for (u32 polls = 1;; ++polls) {
    if (arrived(word = load_acquire_system(flag))) return 0;
    if (polls % 64) continue;
    u64 verdict = 0;
#pragma unroll 1
    for (int writer = 0; writer < WORLD && !verdict; ++writer) {
      const u64 notice = read_notice(link, writer);
      // A rank that closed in good order matters only to those who still lack its signal.
      const bool just_closed = notice == make_notice(FAULT_CLOSED, 1u << writer);
      if (!just_closed || writer == source) verdict = notice;
      if (arrived(word = load_acquire_system(flag))) return 0;
    }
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

DEVICE u64* signals_of(const Link& link, int owner, const Step& step) {
  return link.region<u64>(owner, SIGNALS_OFFSET) + (step.number & 1) * MAX_SIGNALS * WORLD;
}

// Publishes the block's stores, and releases the slots it has read. The grid writes all
// `link.signals` flags on every rank at every step, so none can grow stale enough to wrap.
DEVICE void signal_all(const Link& link, const Step& step, u32 call, int tokens) {
  if (__syncthreads_or(step.failed)) return;
  const u64 word = step.number << 32 | call << 24 | tokens;
#if TICKET
  if (threadIdx.x >= 32) return;
  u32 ticket = 0;
  if (gridDim.x > 1 && threadIdx.x == 0) {
#if TICKET == 1
    asm volatile("atom.acq_rel.sys.global.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(&link.state->ticket), "r"(gridDim.x - 1) : "memory");
#else
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(&link.state->ticket), "r"(gridDim.x - 1) : "memory");
#endif
  }
  ticket = __shfl_sync(ALL_LANES, ticket, 0);
  __syncwarp();
  if (ticket == gridDim.x - 1 && threadIdx.x < WORLD)
    store_release_system(signals_of(link, threadIdx.x, step) + link.rank, word);
#else
  for (u32 i = threadIdx.x;; i += THREADS) {
    const u32 flag = blockIdx.x + i / WORLD * gridDim.x;
    if (flag >= link.signals) break;
    store_release_system(signals_of(link, i % WORLD, step) + flag * WORLD + link.rank, word);
  }
#endif
}

// Waits for every block of every rank. Thread r < WORLD learns rank r's T in `tokens`.
DEVICE bool wait_for_all(const Link& link, const Step& step, u32 call, int& tokens) {
  u64 notice = 0;
  // A rank that gave up on this one may since have reused the rows that it is about to read.
  if (threadIdx.x >= THREADS - WORLD) {
    const u64 left = read_notice(link, THREADS - 1 - threadIdx.x);
    if (fault_of(left) == FAULT_SILENT) notice = left;
  }
  const u64* flags = signals_of(link, link.rank, step);
  const u32 number = step.number;
  const u32 count = TICKET ? WORLD : link.signals * WORLD;
  for (u32 i = threadIdx.x; i < count && !step.failed && !notice; i += THREADS) {
    u64 word;
    notice = wait_until(link, flags + i, i % WORLD, word, [=](u64 w) { return w >> 32 == number; });
    if (!notice && u32(word) >> 24 != call) notice = make_notice(FAULT_OUT_OF_STEP, 1u << i % WORLD);
    if (i < WORLD) tokens = word & 0xffffff;
  }
  return all_arrived(link, step.failed, notice);
}

// A combine's signals release the dispatch slots. Where there was none, this handshake does.
// Any one block speaks for its rank, so a waiting block never depends on one that has not started.
DEVICE void release_if_uncombined(const Link& link, Step& step) {
  if (!step.follows_dispatch) return;
  u64 notice = 0, word;
  if (threadIdx.x < WORLD && !step.failed) {
    const int peer = threadIdx.x;
    const u64 number = step.number;
    store_release_system(link.region<u64>(peer, RELEASES_OFFSET) + link.rank, number);
    const u64* flag = link.region<u64>(link.rank, RELEASES_OFFSET) + peer;
    notice = wait_until(link, flag, peer, word, [=](u64 w) { return w >= number; });
  }
  step.failed = !all_arrived(link, step.failed, notice);
}
