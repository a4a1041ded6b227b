// Thread block clusters and their distributed shared memory.
#pragma once
#include "ptx.cuh"

// The same shared-memory offset in the cluster's CTA of this rank.
DEVICE u32 map_to_cta(u32 address, u32 cta_rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(cta_rank));
  return mapped;
}

DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Releases no earlier write.
DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
