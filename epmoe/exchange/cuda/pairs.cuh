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

// Called by a whole warp; `token_lanes` are the lanes that hold the same token, k ascending.
DEVICE Destination locate(const CommContext& comm, const Choice& choice, int token, int k,
                          u32 token_lanes) {
  Destination to;
  to.token_active = __ballot_sync(ALL_LANES, choice.on) & token_lanes;
  int room = 1;
  if (choice.on && u64(choice.id) < EXPERTS) {
    to.expert = choice.id;
    if constexpr (CUSTOM_PLACEMENT) {
      const auto& replicas = comm.placement->replicas[to.expert];
      const u32 home = replicas.homes[u32(comm.rank + token) % replicas.count];
      to.rank = home % MAX_RANKS, to.local = home / MAX_RANKS;
      if constexpr (MIN_LOCAL_EXPERTS < TOP_K) room = comm.placement->experts_on[to.rank];
    } else {
      // The first LARGER ranks hold one expert more.
      constexpr u32 EACH = EXPERTS / (WORLD - SHARED_RANKS);
      constexpr u32 LARGER = EXPERTS % (WORLD - SHARED_RANKS);
      const bool on_larger = to.expert < int(LARGER * (EACH + 1));
      const u32 index = on_larger ? to.expert : to.expert - LARGER;
      room = EACH + on_larger;
      to.rank = on_larger ? index / (EACH + 1) : index / (EACH ? EACH : 1);
      to.local = index - to.rank * room;
      to.rank += SHARED_RANKS;
    }
  } else {
    to.bad = choice.on && choice.id != -1;
  }
  if constexpr (SHARED_RANKS > 0) {
    constexpr int COPIES = SHARED_RANKS / (PAIRS > TOP_K ? PAIRS - TOP_K : 1);
    if (k >= TOP_K && k < PAIRS && to.token_active) {
      to.expert = EXPERTS + k - TOP_K;
      to.rank = (k - TOP_K) * COPIES + comm.rank % (COPIES ? COPIES : 1);
    }
  }
  if constexpr (MIN_LOCAL_EXPERTS < TOP_K) {  // repeated ids must not overflow expand_x
    const u32 earlier = __match_any_sync(ALL_LANES, to.rank) & token_lanes & lanemask_lt();
    if (to.rank >= 0 && __popc(earlier) >= room) to.rank = -1, to.bad = true;
  }
  return to;
}

}  // namespace exchange
