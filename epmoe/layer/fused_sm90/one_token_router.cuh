// One token's logits. A few CTAs compute them, 8 each, and then every CTA reads them all.
//
// Polls and stores of one line of L2 delay each other. So a CTA stores its logits as one sector,
// and only one warp of each CTA polls, with pauses.
#pragma once
#include "one_token.cuh"

// A CTA that is not resident computes nothing. So after so many polls a waiting CTA starts to
// compute the missing logits itself.
constexpr u32 PATIENCE = JIT_PATIENCE, PAUSE_NS = 100;

class TokenLogits {
 public:
  // Before pdl_wait().
  DEVICE explicit TokenLogits(const OneToken& p) : p(p) {
    if (p.router.weight) logits::prefetch(p.router.weight, first(0), first(1), MATH_THREADS + 32);
  }

  // By the whole CTA, whose first barrier also shows `s.set` to all. Leaves them in `s.logits`.
  DEVICE void gather(SharedStorage& s) const {
    static_assert(logits::EXPERTS <= CTAS * MATH_WARPS);
    const u32 expert = first(0) + warp_id();
    if (warp_uniform(expert < first(1))) s.own_logits[warp_id()] = compute(expert);
    __syncthreads();
    u32* words = reinterpret_cast<u32*>(p.sets + s.set * SET_VECTORS + INTERMEDIATE_VECTORS);
    if (const u32 e = first(0) + threadIdx.x; e < first(1))
      st_relaxed_gpu(words + e, __float_as_uint(s.own_logits[threadIdx.x]));
    if (warp_uniform(warp_id()) == MATH_WARPS) poll(s, words);
    __syncthreads();
  }

 private:
  const OneToken& p;

  // The first expert of this CTA, or of the next.
  static DEVICE u32 first(u32 later) {
    return min((blockIdx.x + later) * MATH_WARPS, logits::EXPERTS);
  }

  DEVICE float compute(u32 expert) const {
    const u32 bias = p.router.load_logit_bias(expert);
    return p.router.with_logit_bias(logits::project_one(p.x, p.router.weight, expert), bias);
  }

  DEVICE void poll(SharedStorage& s, u32* words) const {
    // So that CTAs help with different logits.
    const u32 start = blockIdx.x * logits::EXPERTS / CTAS;
#pragma unroll 1
    for (u32 polls = 0;; ++polls) {
      __nanosleep(PAUSE_NS);
      const u32 missing = logits::poll(words, s.logits, start);
      if (missing == logits::EXPERTS) return;
      if (polls >= PATIENCE) st_relaxed_gpu(words + missing, __float_as_uint(compute(missing)));
    }
  }
};
