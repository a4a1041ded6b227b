// Lists the tiles that the Hopper kernel's scheduler gives for the first `tickets` tickets.
#include "../../epmoe/experts/sm90/schedule.cuh"

extern "C" __global__ void list_tiles(const int* counts, u32 experts, u32 capacity, u32 band,
                                      u32 tickets, u32* listed) {
  Schedule schedule([=](u32 expert) { return counts[expert]; }, experts, capacity, band);
  for (u32 ticket = 0; ticket < tickets; ++ticket) {
    const Tile t = schedule.tile(ticket);
    const u32 fields[] = {t.second, t.expert,     t.first_row, t.rows,
                          t.column, t.first_step, t.end_step};
    for (u32 i = 0; i < 7; ++i) listed[7 * ticket + i] = fields[i];
  }
}
