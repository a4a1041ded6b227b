// One token's logits. Each CTA computes a few, and then reads those of all the others.
#pragma once
#include "one_token.cuh"

// A CTA that is not resident computes nothing. So after so many polls, some 10 us, a waiting CTA
// starts to compute the missing logits itself.
constexpr u32 PATIENCE = 24;

class TokenLogits {
 public:
  // Before pdl_wait().
  DEVICE explicit TokenLogits(const OneToken& p) : p(p) {
    if (p.router.weight) logits::prefetch(p.router.weight, first(0), first(1), MATH_THREADS + 32);
  }

  // By the whole CTA, whose first barrier also shows `s.set` to all. Leaves them in `s.logits`.
  DEVICE void gather(SharedStorage& s) const {
    static_assert(ceil_div(logits::EXPERTS, CTAS) <= MATH_WARPS);
    const u32 expert = first(0) + warp_id();
    const bool computes = warp_uniform(expert < first(1));
    const float logit = computes ? compute(expert) : 0;
    __syncthreads();
    u32* words = reinterpret_cast<u32*>(p.sets + s.set * SET_VECTORS + INTERMEDIATE_VECTORS);
    if (computes) publish(words + expert, logit);
    // One warp only: more would queue up at the same few lines of L2.
    if (warp_uniform(warp_id()) == MATH_WARPS) poll(s, words);
    __syncthreads();
  }

 private:
  const OneToken& p;

  // The first expert of this CTA, or of the next.
  static DEVICE u32 first(u32 later) { return (blockIdx.x + later) * logits::EXPERTS / CTAS; }

  DEVICE float compute(u32 expert) const {
    const u32 bias = p.router.load_logit_bias(expert);
    return p.router.with_logit_bias(logits::project_one(p.x, p.router.weight, expert), bias);
  }

  static DEVICE void publish(u32* word, float logit) {
    if (lane_id() == 0) st_relaxed_gpu(word, __float_as_uint(logit));
  }

  DEVICE void poll(SharedStorage& s, u32* words) const {
    constexpr u32 EXPERTS = logits::EXPERTS, PASSES = ceil_div(EXPERTS, 32);
#pragma unroll 1
    for (u32 polls = 0;; ++polls) {
      u32 seen[PASSES], gap = EXPERTS;  // from this CTA's experts on, so that CTAs help with others
#pragma unroll
      for (u32 i = 0, e = lane_id(); i < PASSES; ++i, e += 32)
        seen[i] = e < EXPERTS ? ld_relaxed_gpu(words + e) : 0;
#pragma unroll
      for (u32 i = 0, e = lane_id(); i < PASSES; ++i, e += 32) {
        if (seen[i] == UNWRITTEN) gap = min(gap, (e + EXPERTS - first(0)) % EXPERTS);
        if (e < EXPERTS) s.logits[e] = from_float<selection::Logit>(__uint_as_float(seen[i]));
      }
      gap = __reduce_min_sync(ALL_LANES, gap);
      if (gap == EXPERTS) return;
      const u32 missing = (first(0) + gap) % EXPERTS;
      if (polls >= PATIENCE) publish(words + missing, compute(missing));
    }
  }
};
