// The rest of a dispatch in waves, on a few SMs beside the experts' kernel.
//
// dispatch.cu has put the pairs and the first experts' rows, left each row in this rank's own
// slots, and noted in which wave each rank needs it. The first signal here stands for all of that.
// Then each warp goes through the `count` waves on its own, and the last to finish one signals it.
// None waits for a peer. Its constants are those of constants.cuh.
#include "rows.cuh"
#include "signal.cuh"

using namespace exchange;

using Part = Segment<PAYLOAD_VECTORS, 8>;
static_assert(SCALES <= 32 * Part::PER_ROW);

// An item is one part of one token's row.
DEVICE void send_part(const CommContext& comm, u32 item, u32 ranks) {
  const u32 segment = item % Part::PER_ROW, scale_index = 32 * segment + lane_id();
  const u64 slot = comm.rank * MAX_TOKENS + item / Part::PER_ROW;
  const auto row_on = [&](int rank) {
    return comm.region<uint4>(rank, ROWS_OFFSET) + slot * PAYLOAD_VECTORS;
  };
  const auto scale_on = [&](int rank) {
    return comm.region<float>(rank, SCALES_OFFSET) + slot * SCALES + scale_index;
  };
  Part part;
  part.load(row_on(comm.rank), segment);
  const bool has_scale = SCALES && scale_index < u32(SCALES);
  const float scale = has_scale ? *scale_on(comm.rank) : 0.f;
  while (ranks) {
    const int rank = pop_lowest_bit(ranks);
    part.store(row_on(rank), segment);
    if (has_scale) *scale_on(rank) = scale;
  }
}

DEVICE u32 ranks_in_wave(u64 waves, u32 wave) {
  u32 ranks = 0;
#pragma unroll
  for (int rank = 0; rank < WORLD; ++rank) ranks |= (u8(waves >> 8 * rank) == wave) << rank;
  return ranks;
}

// Causality order is transitive, so one release at system scope covers every warp's stores.
DEVICE void finish_wave(const CommContext& comm, u64 epoch, u32 wave, u32 warps) {
  __syncwarp();
  u32 earlier = 0;
  if (lane_id() == 0) earlier = atom_acq_rel_gpu_inc(comm.state->wave_senders + wave, warps - 1);
  __syncwarp();
  if (warp_uniform(earlier) == warps - 1 && lane_id() < WORLD)
    st_release_sys(flags_to(comm, lane_id(), epoch) + 1 + wave, epoch);
}

// A warp's items are every `warps`-th part of the rows. It looks at 32 of them at a time.
DEVICE void send_all(const CommContext& comm, u64 epoch, u32 tokens, u32 count) {
  const u32 warps = gridDim.x * WARPS, items = tokens * Part::PER_ROW;
  const u32 own = warp_id() * gridDim.x + blockIdx.x, stride = 32 * warps;
  const auto waves_from = [&](u32 first) {
    const u32 item = first + lane_id() * warps;
    return item < items ? comm.sent->waves[item / Part::PER_ROW] : ~0ull;
  };
  const u64 at_start = waves_from(own);
  for (u32 wave = 0; wave < count; ++wave) {
    u64 next = at_start;
    for (u32 first = own; first < items; first += stride) {
      const u32 ranks = ranks_in_wave(next, wave);
      next = waves_from(first + stride);
      for (u32 lanes = __ballot_sync(ALL_LANES, ranks); lanes;) {
        const int lane = pop_lowest_bit(lanes);
        send_part(comm, first + lane * warps, __shfl_sync(ALL_LANES, ranks, lane));
      }
    }
    finish_wave(comm, epoch, wave, warps);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    waves(const __grid_constant__ CommContext comm, u32 tokens, u32 count) {
  __shared__ Epoch epoch;
  pdl_wait();
  // Read before the experts' kernel can start and advance it.
  if (threadIdx.x == 0) epoch = current_epoch(comm);
  __syncthreads();
  pdl_launch_dependents();
  if (epoch.failed) return;
  if (blockIdx.x == 0) signal_all(comm, epoch, IN_WAVES, 0, 1 + count, tokens);
  send_all(comm, epoch.number, tokens, count);
}
