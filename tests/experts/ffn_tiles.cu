// Lists the tiles that the Hopper kernel's scheduler gives for the first `tiles` indices.
#include "experts/sm90/scheduler.cuh"

extern "C" __global__ void list_tiles(const int* counts, u32 experts, u32 capacity, u32 group_m,
                                      u32 lead, u32 tiles, u32* listed) {
  pdl_wait();
  TileScheduler scheduler([=](u32 expert) { return counts[expert]; }, experts, capacity, group_m);
  for (u32 index = 0; index < tiles; ++index) {
    const Tile t = scheduler.tile(index, lead);
    const u32 fields[] = {t.in_gemm2, t.expert, t.first_row, t.rows, t.n_block, t.k_begin, t.k_end};
    for (u32 i = 0; i < 7; ++i) listed[7 * index + i] = fields[i];
  }
}
