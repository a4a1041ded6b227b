// mbarrier, and the election of the one lane that drives it.
#pragma once
#include "sm90/cluster.cuh"
#include "spin.cuh"

DEVICE bool elect_one_sync() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

struct MBarrier {
  u64 state;

  DEVICE u32 address() const { return smem_address(this); }

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  DEVICE void arrive(u32 count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count)
                 : "memory");
  }

  // One arrival for the whole warp.
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  // This thread's arrival, made when its cp.async copies so far have landed.
  DEVICE void cp_async_arrive_noinc() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  DEVICE void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // On this barrier's twin in another CTA of the cluster.
  DEVICE void arrive_remote(u32 cta_rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                     map_to_cta(address(), cta_rank))
                 : "memory");
  }

  DEVICE void arrive_expect_tx_remote(u32 cta_rank, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     map_to_cta(address(), cta_rank)),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the phase of this parity to complete. On a new barrier, parity 1 passes at once.
  DEVICE void wait(u32 parity) {
    spin_until([&] {
      u32 complete;
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                   "selp.u32 %0, 1, 0, p;}"
                   : "=r"(complete)
                   : "r"(address()), "r"(parity)
                   : "memory");
      return complete;
    });
  }
};

template <u32 N> DEVICE void init_all(MBarrier (&barriers)[N], u32 arrivals) {
#pragma unroll
  for (MBarrier& barrier : barriers) barrier.init(arrivals);
}

DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Stores 16 bytes in another CTA of the cluster, and completes them on that CTA's barrier.
DEVICE void st_async_remote(u32 cta_rank, void* target, uint4 v, MBarrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
               "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(map_to_cta(smem_address(target), cta_rank)),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(map_to_cta(barrier.address(), cta_rank))
               : "memory");
}
