// The stamps by which a combine finds ranks that are out of step. stamp.py has their fields.
#pragma once
#include "signal.cuh"

namespace exchange {

DEVICE u32 with_router(u32 stamp, const u32* router) {
  return router ? stamp | *router * 0x9E3779B1u >> 21 << 10 : stamp;
}

DEVICE bool clash(u32 a, u32 b) {
  const u32 round_a = a & 7, round_b = b & 7, router_a = a >> 10, router_b = b >> 10;
  const bool rounds = round_a != round_b && (round_a && round_b || (round_a | round_b) == 1);
  const bool layers = ((a ^ b) >> 3 & 127) && router_a && router_b && router_a != router_b;
  return rounds || layers;
}

// By the whole CTA, after the wait that has filled `stamps`.
DEVICE bool all_in_step(const CommContext& comm, const int* stamps) {
  // Each warp judges for itself, which spares a barrier while all is well.
  const u32 theirs = stamps[lane_id() % WORLD];
  if (__all_sync(ALL_LANES, theirs == stamps[0])) return true;
  const bool astray = lane_id() < WORLD && clash(theirs, stamps[comm.rank]);
  if (!__any_sync(ALL_LANES, astray)) return true;
  record_failure(comm, astray ? make_notice(FAULT_OUT_OF_STEP, 1u << lane_id()) : 0);
  return false;
}

}  // namespace exchange
