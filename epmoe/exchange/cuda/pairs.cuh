// From a caller's (token, k) to the rank and the local expert that serve it.
#pragma once
#include "context.cuh"

namespace exchange {

struct DispatchInput {
  const uint4* x;
  const void* ids;
  const void* weights;
  const bool* active;
  const float* scales;
  const Placement* placement;
  u64* layer_load;  // counted beside the exchange's, unless it is null
  int tokens, ids_are_wide, active_per_pair;
  int weight_type;  // a `FloatType`; of the weights
  int keeps_own;  // every row also goes into this rank's own window, for its shared experts
  int waves;      // if any, waves.cu signals, and sends the rows that the first experts do not need
};

// A pair as the caller gave it. Pairs past TOP_K belong to shared experts.
struct Choice {
  i64 id = -1;
  bool on = false;

  DEVICE void load(const DispatchInput& in, int token, int k) {
    id = -1, on = false;
    if (token >= in.tokens || k >= TOP_K) return;
    const int pair = token * TOP_K + k;
    id = in.ids_are_wide ? static_cast<const i64*>(in.ids)[pair]
                         : static_cast<const int*>(in.ids)[pair];
    on = !in.active || in.active[in.active_per_pair ? pair : token];
  }
};

struct Destination {
  int rank = -1;  // -1: the pair is not served
  int local = 0;
  int expert = -1;
  bool bad = false;
  bool token_active;
};

// The placement is read from a copy in shared memory, so that no global load depends on an id. A
// kernel has 48 KiB of static shared memory, of which count.cuh takes up to 40. A table that does
// not fit beside that, with about 1000 experts or 1500 slots, is read where it lies.
constexpr bool CACHES_PLACEMENT = sizeof(Placement) <= 7680;
constexpr u32 CACHED_VECTORS = CACHES_PLACEMENT ? sizeof(Placement) / 16 : 1;
static_assert(sizeof(Placement) % 16 == 0);

DEVICE uint4* placement_cache() {
  __shared__ uint4 vectors[CACHED_VECTORS];
  return vectors;
}

// By the whole CTA, ahead of a barrier. It may precede pdl_wait(): a table changes only while the
// GPU is idle.
DEVICE void cache_placement(const DispatchInput& in) {
  if constexpr (CACHES_PLACEMENT) {
    for (u32 i = threadIdx.x; i < CACHED_VECTORS; i += THREADS)
      placement_cache()[i] = reinterpret_cast<const uint4*>(in.placement)[i];
  }
}

// Called by a whole warp; `token_lanes` are the lanes that hold the same token, k ascending.
DEVICE Destination locate(const CommContext& comm, const DispatchInput& in, const Choice& choice,
                          int token, int k, u32 token_lanes) {
  const Placement& placement =
      CACHES_PLACEMENT ? *reinterpret_cast<const Placement*>(placement_cache()) : *in.placement;
  Destination to;
  to.token_active = __ballot_sync(ALL_LANES, choice.on) & token_lanes;
  const bool routed = choice.on && u64(choice.id) < EXPERTS;
  const bool shared = SHARED_RANKS > 0 && k >= TOP_K && k < PAIRS && to.token_active;
  to.bad = choice.on && !routed && choice.id != -1;
  int room = 1;
  if (routed || shared) {
    to.expert = shared ? EXPERTS + k - TOP_K : choice.id;
    const u32 first = placement.first[to.expert], copies = placement.first[to.expert + 1] - first;
    // Replicas take a source's tokens in turn; a shared rank takes all of a source's tokens.
    const u32 turn = comm.rank + (shared ? 0 : token);
    if (copies) {  // or else it was lost with an excluded rank
      const u32 home = placement.homes[first + (copies > 1 ? turn % copies : 0)];
      to.rank = home % MAX_RANKS, to.local = home / MAX_RANKS;
      if constexpr (MIN_LOCAL_EXPERTS < TOP_K) room = placement.room[to.rank];
    }
  }
  if constexpr (MIN_LOCAL_EXPERTS < TOP_K) {  // repeated ids must not overflow expand_x
    const u32 earlier = __match_any_sync(ALL_LANES, to.rank) & token_lanes & lanemask_lt();
    if (to.rank >= 0 && __popc(earlier) >= room) to.rank = -1, to.bad = true;
  }
  return to;
}

}  // namespace exchange
