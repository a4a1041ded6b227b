// The Tensor Memory Accelerator (TMA), and the fences of the async proxy that it and wgmma use.
#pragma once
#include "sm90/mbarrier.cuh"

// CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Orders ordinary accesses to global memory with TMA's.
DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Orders ordinary accesses to shared memory, cp.async's among them, with wgmma's.
DEVICE void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE u64 l2_cache_policy(bool evict_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return evict_first ? first : normal;
}

DEVICE void bulk_prefetch_l2(const void* start, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start),
               "r"(bytes), "l"(policy));
}

// Of one box, into L2.
#define TMA_PREFETCH(dimensions) "cp.async.bulk.prefetch.tensor." dimensions ".L2.global"

DEVICE void tma_prefetch(const TensorMap& map, int a, int b, int c) {
  asm volatile(TMA_PREFETCH("3d") " [%0, {%1, %2, %3}];" ::"l"(&map), "r"(a), "r"(b), "r"(c));
}

DEVICE void tma_prefetch(const TensorMap& map, int a, int b, int c, int d, int e) {
  asm volatile(TMA_PREFETCH("5d") " [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(a), "r"(b),
               "r"(c), "r"(d), "r"(e));
}

// Loads of one box. Coordinates go innermost first, and what is out of bounds reads as zero.
#define TMA_LOAD(dimensions) \
  "cp.async.bulk.tensor." dimensions ".shared::cluster.global.mbarrier::complete_tx::bytes"

DEVICE void tma_load(u32 target, const TensorMap& map, MBarrier& full, int a, int b) {
  asm volatile(TMA_LOAD("2d") " [%0], [%1, {%3, %4}], [%2];" ::"r"(target), "l"(&map),
               "r"(full.address()), "r"(a), "r"(b)
               : "memory");
}

DEVICE void tma_load_multicast(u32 target, const TensorMap& map, MBarrier& full, int a, int b,
                               u16 cta_mask) {
  asm volatile(TMA_LOAD("2d") ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(target), "l"(&map), "r"(full.address()), "r"(a), "r"(b), "h"(cta_mask)
               : "memory");
}

DEVICE void tma_load(u32 target, const TensorMap& map, MBarrier& full, int a, int b, int c,
                     u64 policy) {
  asm volatile(TMA_LOAD("3d") ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;"
               ::"r"(target), "l"(&map), "r"(full.address()), "r"(a), "r"(b), "r"(c), "l"(policy)
               : "memory");
}

DEVICE void tma_load(u32 target, const TensorMap& map, MBarrier& full, int a, int b, int c, int d,
                     int e, u64 policy) {
  asm volatile(TMA_LOAD("5d") ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
               ::"r"(target), "l"(&map), "r"(full.address()), "r"(a), "r"(b), "r"(c), "r"(d),
               "r"(e), "l"(policy)
               : "memory");
}
