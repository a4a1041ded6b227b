// Hopper's barriers, clusters and tensor copies. Shared memory goes by its 32-bit address.
#pragma once
#include "ptx.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE bool elect_one_lane() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// The same place in another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Orders no memory access.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void sync_warpgroup(u32 group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

// True in every thread of the warpgroup if it is true in one.
DEVICE bool any_in_warpgroup(u32 group, bool value) {
  u32 any;
  asm volatile("{.reg .pred p, q; setp.ne.u32 p, %2, 0; bar.red.or.pred q, %1, 128, p;"
               "selp.u32 %0, 1, 0, q;}"
               : "=r"(any)
               : "r"(group + 1), "r"(u32(value))
               : "memory");
  return any;
}

// These waits are for work that is already running, so only a defect can make one expire.
template <class Done> DEVICE void spin_until(Done done) {
  if (done()) return;
  const u32 start = nanoseconds() >> 30;
  while (!done()) {
    if (u32(nanoseconds() >> 30) - start > WAIT_LIMIT_SECONDS) __trap();
  }
}

struct Barrier {
  u64 state;

  DEVICE u32 address() const { return shared_address(this); }

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  DEVICE void arrive_for(u32 threads) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(threads)
                 : "memory");
  }

  // Counts as this thread's arrival once its `copy_vector`s and `copy_float`s so far are done.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  DEVICE void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address(), rank))
                 : "memory");
  }

  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  DEVICE void arrive_in_block_expecting(u32 rank, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     in_block(address(), rank)),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the phase of this parity to end. On a new barrier, parity 1 passes at once.
  DEVICE void wait(u32 parity) {
    spin_until([&] {
      u32 ended;
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                   "selp.u32 %0, 1, 0, p;}"
                   : "=r"(ended)
                   : "r"(address()), "r"(parity)
                   : "memory");
      return ended;
    });
  }
};

template <u32 N> DEVICE void init_all(Barrier (&barriers)[N], u32 arrivals) {
#pragma unroll
  for (Barrier& barrier : barriers) barrier.init(arrivals);
}

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Stores 16 bytes in another block, and counts them on that block's barrier.
DEVICE void store_in_block(u32 rank, void* target, uint4 v, Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
               "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_block(shared_address(target), rank)),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(in_block(barrier.address(), rank))
               : "memory");
}

// Not atomicAdd, which the compiler follows with a shuffle that waits for the result.
DEVICE u32 fetch_and_increment(u32* counter) {
  u32 before;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xfffffffe;"
               : "=r"(before)
               : "l"(counter)
               : "memory");
  return before;
}

DEVICE void add_release(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE u32 load_relaxed(const u32* counter) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

DEVICE u32 load_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Orders ordinary accesses to global memory with tensor copies.
DEVICE void fence_tensor_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Orders ordinary accesses to shared memory with wgmma's.
DEVICE void fence_operands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Moves registers between the warpgroups of a block.
template <u32 COUNT> DEVICE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <u32 COUNT> DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// If `wanted`, starts a copy of 16 bytes, which are zeros unless `present`. After a branch, the
// compiler would put three idle shared loads before the copy.
DEVICE void copy_vector(u32 target, const void* source, bool wanted, bool present) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0;"
               "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %3;}" ::"r"(target),
               "l"(source), "r"(u32(wanted)), "r"(present ? 16 : 0)
               : "memory");
}

DEVICE void copy_float(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE u64 cache_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

DEVICE void prefetch_into_l2(const void* start, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start),
               "r"(bytes), "l"(policy));
}

// Copies of one box of a tensor. Coordinates go innermost first; what lies outside reads as zero.
#define TENSOR_COPY(axes) \
  "cp.async.bulk.tensor." axes ".shared::cluster.global.mbarrier::complete_tx::bytes"

DEVICE void copy_box(u32 target, const TensorMap& map, Barrier& done, int a, int b) {
  asm volatile(TENSOR_COPY("2d") " [%0], [%1, {%3, %4}], [%2];" ::"r"(target), "l"(&map),
               "r"(done.address()), "r"(a), "r"(b)
               : "memory");
}

DEVICE void multicast_box(u32 target, const TensorMap& map, Barrier& done, int a, int b,
                          u16 blocks) {
  asm volatile(TENSOR_COPY("2d") ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(target), "l"(&map), "r"(done.address()), "r"(a), "r"(b), "h"(blocks)
               : "memory");
}

DEVICE void copy_box(u32 target, const TensorMap& map, Barrier& done, int a, int b, int c,
                     u64 policy) {
  asm volatile(TENSOR_COPY("3d") ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;"
               ::"r"(target), "l"(&map), "r"(done.address()), "r"(a), "r"(b), "r"(c), "l"(policy)
               : "memory");
}

DEVICE void copy_box(u32 target, const TensorMap& map, Barrier& done, int a, int b, int c, int d,
                     int e, u64 policy) {
  asm volatile(TENSOR_COPY("5d") ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
               ::"r"(target), "l"(&map), "r"(done.address()), "r"(a), "r"(b), "r"(c), "r"(d),
               "r"(e), "l"(policy)
               : "memory");
}

// Stores four 8 x 8 matrices transposed. Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void store_transposed(u32 address, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// Loads four matrices of 8 rows of 16 bytes, with the addresses given likewise.
DEVICE uint4 load_matrices(u32 address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

DEVICE uint4 load_shared(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}
