// Signal and wait-until. Every dispatch and every combine is one epoch. Its sending half is cut
// into chunks, each of which signals every rank; its receiving half waits for all those signals.
#pragma once
#include "context.cuh"

namespace exchange {

// The expert layout adds 1. A window that was never signalled holds 0. IN_WAVES is a dispatch in
// the expert layout whose first chunk brings all but the rows, and whose chunk 1 + w is wave w.
enum Call : u32 { RELEASE = 0, IN_WAVES = 1, DISPATCH = 2, COMBINE = 4 };

// A launch runs either half or both. With OPEN, the next kernel claims no chunk, so PDL may
// launch it before this one has made its claims.
enum Halves { SENDING = 1, RECEIVING = 2, OPEN = 4 };

struct Epoch {
  u64 number;
  bool follows_dispatch;
  bool failed;
  u32 excluded;  // as in `State`

  DEVICE bool excludes(int rank) const { return excluded >> rank & 1; }
};

DEVICE Epoch current_epoch(const CommContext& comm) {
  const u64 progress = ld_relaxed_sys(&comm.state->progress[blockIdx.x]);
  // `failure` and `excluded` in one load: a separate one costs a staged round half a microsecond.
  const auto [failure, excluded] = ld_relaxed_sys(reinterpret_cast<const ulonglong2*>(comm.state));
  return {progress >> 1, bool(progress & 1), failure != 0, u32(excluded)};
}

// After the wait, when this rank's own signals show that its sending half is over.
DEVICE void advance(const CommContext& comm, const Epoch& epoch, bool dispatched) {
  if (blockIdx.x == 0) comm.state->sending.reset();
  for (u32 i = blockIdx.x + threadIdx.x * gridDim.x; i < MAX_SIGNALS; i += THREADS * gridDim.x)
    comm.state->progress[i] = (epoch.number + 1) << 1 | dispatched;
}

// Of a dispatch, for its combine.
DEVICE void keep_token_counts(const CommContext& comm, const int* tokens_of) {
  if (blockIdx.x == 0 && threadIdx.x < WORLD)
    comm.state->tokens_of[threadIdx.x] = tokens_of[threadIdx.x];
}

// A CTA claims chunks until it is told that none is left (gridDim.x or more), and only then
// waits. So no signal depends on a CTA that waiting ones keep off the GPU. A launch makes exactly
// 2 * gridDim.x claims, which brings the counter back to 0. Unless the launch is OPEN, all of
// them precede pdl_launch_dependents(), so the next launch may claim before it waits for this one.
DEVICE u32 claim_chunk(const CommContext& comm) {
  __shared__ u32 claimed;
  // Not in the first warp, which may be busy signalling.
  if (threadIdx.x == THREADS - 1) claimed = atomicInc(&comm.state->claims, 2 * gridDim.x - 1);
  __syncthreads();
  const u32 chunk = claimed;
  __syncthreads();
  return chunk;
}

// A notice says why a rank has stopped: a FAULT_ in the high word, the ranks at fault in the low.
DEVICE u64 make_notice(u32 fault, u32 ranks) { return u64(fault) << 32 | ranks; }
DEVICE u32 fault_of(u64 notice) { return notice >> 32; }

DEVICE bool closed_in_order(u64 notice, int writer) {
  return notice == make_notice(FAULT_CLOSED, 1u << writer);
}

DEVICE u64 read_notice(const CommContext& comm, int writer) {
  return ld_acquire_sys(comm.region<u64>(comm.rank, NOTICES_OFFSET) + writer);
}

// Spins until `arrived()` and returns 0, or returns the notice that ends the wait.
// `astray()` says that the source is making another call at this epoch.
template <class Arrived, class Astray>
DEVICE u64 wait_until(const CommContext& comm, int source, Arrived arrived, Astray astray,
                      u32 grace_ns = 0) {
  u64 deadline = 0;
  for (u32 polls = 1;; ++polls) {
    if (arrived()) return 0;
    if (polls % 64) continue;
    u64 verdict = 0;
#pragma unroll 1
    for (int writer = 0; writer < WORLD && !verdict; ++writer) {
      const u64 notice = read_notice(comm, writer);
      // CLOSED and OUT_OF_STEP end only a wait for the writer itself: it may have closed after its
      // last signal, and who is out of step is better judged from the signals.
      const bool minor = closed_in_order(notice, writer) || fault_of(notice) == FAULT_OUT_OF_STEP;
      if (!minor || writer == source) verdict = notice;
      if (arrived()) return 0;
    }
    if (astray()) return make_notice(FAULT_OUT_OF_STEP, 1u << source);
    const u64 now = globaltimer();
    if (!deadline) deadline = now + comm.timeout_ns + grace_ns;
    if (!verdict && now > deadline) verdict = make_notice(FAULT_SILENT, 1u << source);
    if (verdict) return verdict;
  }
}

// By one thread. The first failure is kept, shown to the host and passed on, so that every rank
// blames the same culprit and not those who were waiting for it.
DEVICE void publish_failure(const CommContext& comm, u64 notice) {
  if (atomicCAS(&comm.state->failure, 0ull, notice)) return;
  st_relaxed_sys(comm.failure_on_host, notice);
#pragma unroll 1
  for (int peer = 0; peer < WORLD; ++peer)
    st_release_sys(comm.region<u64>(peer, NOTICES_OFFSET) + comm.rank, notice);
}

// Merges the threads' notices.
__device__ __noinline__ void record_failure(const CommContext& comm, u64 notice) {
  u32 ranks = 0, fault = 0;
#pragma unroll 1
  for (u32 kind = FAULT_SILENT; kind <= FAULT_CLOSED; ++kind)
    if (__syncthreads_or(fault_of(notice) == kind)) fault = kind;
#pragma unroll 1
  for (int rank = 0; rank < WORLD; ++rank)
    if (__syncthreads_or(fault_of(notice) == fault && (notice >> rank & 1))) ranks |= 1u << rank;
  if (threadIdx.x == 0 && fault) publish_failure(comm, make_notice(fault, ranks));
}

// The CTA's verdict on a wait, and the barrier that extends each thread's acquire to all.
DEVICE bool all_arrived(const CommContext& comm, bool failed_before, u64 notice) {
  if (!__syncthreads_or(failed_before || notice)) return true;
  record_failure(comm, notice);
  return false;
}

// One flag for each chunk of `source`. Two sets take turns, so that a rank that is one
// epoch ahead does not erase a signal before it is read.
DEVICE u64* flags_of(const CommContext& comm, int owner, int source, u64 epoch) {
  return comm.region<u64>(owner, SIGNALS_OFFSET) + (source * 2 + u32(epoch % 2)) * MAX_SIGNALS;
}

DEVICE const u64* flags_from(const CommContext& comm, int source, u64 epoch) {
  return flags_of(comm, comm.rank, source, epoch);
}

DEVICE u64* flags_to(const CommContext& comm, int peer, u64 epoch) {
  return flags_of(comm, comm.loopback ? comm.rank : peer, comm.loopback ? peer : comm.rank, epoch);
}

// The first chunk's flag. It is written in every epoch, so 31 bits of the number are enough.
// Another chunk's flag may go unwritten for any number of epochs, so it holds all 64.
struct Header {
  u64 word;

  static DEVICE u64 of(const Epoch& epoch, u32 call, u32 chunks, u32 tokens) {
    return epoch.number << 33 | u64(call) << 30 | (chunks - 1) << 21 | tokens;
  }
  DEVICE bool belongs_to(const Epoch& epoch) const { return !((word ^ epoch.number << 33) >> 33); }
  DEVICE bool in_waves() const { return (word >> 30 & 7) == IN_WAVES; }
  DEVICE u32 call() const { return in_waves() ? DISPATCH + 1 : word >> 30 & 7; }
  DEVICE u32 chunks() const { return (word >> 21 & 511) + 1; }
  DEVICE u32 tokens() const { return word & (1 << 21) - 1; }
};
static_assert(MAX_SIGNALS <= 512 && MAX_TOKENS < 1 << 21);

// A system-scope release costs about a microsecond, and concurrent ones slow each other. So a small
// batch is cut into only as many chunks as give 16 warps of each CTA an item.
DEVICE u32 chunks_for(u32 items, u32 most) {
  constexpr u32 ITEMS = WARPS < 16 ? WARPS : 16;
  return min(most, max(1u, (items + ITEMS - 1) / ITEMS));
}

// Publishes the CTA's stores, and releases the slots that it has read.
DEVICE void signal_all(const CommContext& comm, const Epoch& epoch, u32 call, u32 chunk, u32 chunks,
                       u32 tokens) {
  if (chunk == 0) comm.state->receiving.reset();
  if (__syncthreads_or(epoch.failed) || threadIdx.x >= WORLD) return;
  const u64 word = chunk ? epoch.number : Header::of(epoch, call, chunks, tokens);
  st_release_sys(flags_to(comm, threadIdx.x, epoch.number) + chunk, word);
}

DEVICE bool has_released(const CommContext& comm, int source, const Epoch& epoch) {
  return ld_acquire_sys(comm.region<u64>(comm.rank, RELEASES_OFFSET) + source) >= epoch.number;
}

// Waits for every chunk of every rank, a thread to a flag, and notes each rank's T. With
// `waves_of`, which starts as zeros, it waits for no wave, and notes there how many each rank has.
// An excluded rank is noted as `of_excluded`.
DEVICE bool wait_for_all(const CommContext& comm, const Epoch& epoch, u32 call, int* tokens_of,
                         int* waves_of = nullptr, int of_excluded = 0) {
  constexpr u32 WATCHERS = WARPS / WORLD * 32;  // for each source
  const int source = warp_id() % WORLD;
  const u64* flags = flags_from(comm, source, epoch.number);
  u64 notice = 0;
  const auto astray = [&] { return call >= COMBINE && has_released(comm, source, epoch); };
  // A dead rank keeps live ones from signalling: in their wait for its release, or for its waves.
  // Those waits get to name it, before this one would name the live ranks too.
  const u32 grace_ns = call >= COMBINE ? 500'000'000 : epoch.follows_dispatch ? 250'000'000 : 0;
  u32 chunk = warp_id() / WORLD * 32 + lane_id();
  u32 chunks = chunk < WATCHERS ? comm.max_chunks : 0;
  if (epoch.excludes(source)) {
    chunks = 0;
    if (chunk == 0) tokens_of[source] = of_excluded;
  }
  for (; chunk < chunks && !epoch.failed && !notice; chunk += WATCHERS) {
    Header header;
    const u64 start = PROFILE ? globaltimer() : 0;
    notice = wait_until(comm, source, [&] {
      header.word = ld_relaxed_sys(flags);
      const u64 word = ld_acquire_sys(flags + chunk);
      if (chunk == 0) header.word = word;
      if (header.belongs_to(epoch)) chunks = waves_of && header.in_waves() ? 1 : header.chunks();
      return chunk == 0 ? header.belongs_to(epoch) : word == epoch.number || chunk >= chunks;
    }, astray, grace_ns);
    if (chunk == 0 && !notice) {
      if (header.call() != call) notice = make_notice(FAULT_OUT_OF_STEP, 1u << source);
      tokens_of[source] = header.tokens();
      if (waves_of) waves_of[source] = header.in_waves() ? header.chunks() - 1 : 0;
      if (PROFILE && blockIdx.x == 0) comm.state->waited_ns[source] += globaltimer() - start;
    }
  }
  return all_arrived(comm, epoch.failed, notice);
}

// A combine's signals release the dispatch slots. Where there was none, this handshake does.
// Any one CTA speaks for its rank, so a waiting CTA never depends on one that has not started.
DEVICE void release_if_uncombined(const CommContext& comm, Epoch& epoch) {
  if (!epoch.follows_dispatch) return;
  u64 notice = 0;
  if (threadIdx.x < WORLD && !epoch.failed && !epoch.excludes(threadIdx.x)) {
    const int peer = threadIdx.x;
    st_release_sys(comm.region<u64>(peer, RELEASES_OFFSET) + comm.rank, epoch.number);
    const auto combines = [&] {
      const Header header{ld_acquire_sys(flags_from(comm, peer, epoch.number))};
      return header.belongs_to(epoch) && header.call() >= COMBINE;
    };
    notice = wait_until(comm, peer, [&] { return has_released(comm, peer, epoch); }, combines);
  }
  epoch.failed = !all_arrived(comm, epoch.failed, notice);
  epoch.follows_dispatch = false;
}

// After reading peers' windows. A peer that has failed no longer waits for anyone, so its caller
// may have written over the rows in the meantime.
DEVICE bool peers_stayed(const CommContext& comm) {
  __syncthreads();
  const u64 notice = threadIdx.x < WORLD ? read_notice(comm, threadIdx.x) : 0;
  return all_arrived(comm, false, closed_in_order(notice, threadIdx.x % WORLD) ? 0 : notice);
}

}  // namespace exchange
