// What every exchange kernel is given: the windows, and this rank's private memory.
#pragma once
#include "constants.cuh"
#include "warp.cuh"

namespace exchange {

// Atomic counters that hand out work items. One serves an atomic every 1.5 ns, too few for a whole
// GPU, so there are 8, each for an eighth of the CTAs and on a cache line of its own.
struct ItemCounters {
  u32 next[8][32];

  static DEVICE u32 used(u32 ctas) { return ctas >= 64 ? 8 : 1; }
  DEVICE void reset() {
    if (threadIdx.x < 8) next[threadIdx.x][0] = 0;
  }
};

// The first id that was out of range, for `check()` to report.
struct BadId {
  u64 found;
  i64 id, token, k;

  DEVICE void note(i64 bad_id, i64 its_token, i64 its_k) {
    if (!atomicExch(&found, 1ull)) id = bad_id, token = its_token, k = its_k;
  }
};

struct alignas(128) State {
  u64 failure;   // the first notice that ended this exchange, or 0
  u64 excluded;  // a bit for each rank that is not waited for. Stores to it reach no rank
  BadId bad_id;
  int tokens_of[MAX_RANKS];  // each source's T in the latest dispatch
  u64 masked_for;            // with `masked_from`; see unused_rows.cuh
  int masked_from;
  u32 claims;      // see claim_chunk
  u32 padding[8];  // to the next cache line
  // (next epoch << 1) | whether the last one was a dispatch. Each CTA has a copy, so a CTA that
  // advances its own cannot disturb one that has not started yet.
  u64 progress[MAX_SIGNALS];
  ItemCounters sending, receiving;
  u32 wave_senders[MAX_WAVES];  // the warps that have finished each wave
  u64 waited_ns[16];  // for each rank, with PROFILE; padded to a cache line
};

// Where one of this rank's tokens went.
struct Route {
  static constexpr u32 ACTIVE = 1u << 31;
  u32 pairs;  // a bit for each pair that is served
  u32 ranks;  // a bit for each rank that serves one, and ACTIVE
};

// What combine must know of this rank's own dispatch.
struct Sent {
  Route routes[MAX_TOKENS];
  u64 waves[MAX_TOKENS];  // for waves.cu: a byte for each other rank, 255 if no wave has its row
  float weights[MAX_TOKENS][PAIRS];
};

// A layer's placement, or the config's. Each array is padded to a multiple of 16 bytes.
struct Placement {
  int room[MAX_RANKS];  // each rank's slots
  // Expert e's replicas are homes[first[e]] up to homes[first[e + 1]]. Shared experts that have
  // ranks of their own follow the routed ones.
  int first[FIRST_ENTRIES];
  int homes[HOME_ENTRIES];  // local index * MAX_RANKS + rank
};

struct CommContext {
  u8* windows[MAX_RANKS];  // every rank's, as mapped into this process
  State* state;
  u64* failure_on_host;
  Sent* sent;
  int* pair_rows;  // [source, token, k]: the pair's row in expand_x, or -1
  u64* expert_load;
  u64 timeout_ns;
  int rank;
  int max_chunks;  // that any rank may signal in one epoch
  int loopback;    // for stand_in.py: a signal to a peer arrives here, as that peer's

  template <class T> DEVICE T* region(int owner, u64 offset) const {
    return reinterpret_cast<T*>(windows[owner] + offset);
  }
};

}  // namespace exchange
