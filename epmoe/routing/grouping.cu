// A stable counting sort of (token, k) pairs by expert. Each CTA places one tile of consecutive
// pairs, for which it needs each expert's count in all tiles and in the earlier ones. It counts a
// small input itself, whole, and for a large one adds up the table that count_tiles made. So no
// CTA waits for another, and atomics only count: they never decide an order.
#include "exchange/local/port.cuh"
#include "warp.cuh"

using Id = JIT_ID;
constexpr int EXPERTS = JIT_EXPERTS;
constexpr int THREADS = JIT_THREADS;
constexpr bool FILTERED = JIT_FILTERED;  // sort by `LocalPairs::local_expert`, not by the id itself

constexpr int WARPS = THREADS / 32;
constexpr int THREAD_EXPERTS = (EXPERTS + THREADS - 1) / THREADS;
constexpr u32 SKIPPED = EXPERTS;  // the bin of ids that are out of range, and of padding
constexpr int BINS = EXPERTS + 1;

DEVICE auto load_id(const LocalPairs& ids, u32 pair, u32 end) {
  if constexpr (FILTERED) {
    return ids.load(pair < end ? pair : ~0u);
  } else {
    return pair < end ? static_cast<const Id*>(ids.ids)[pair] : Id(-1);
  }
}

DEVICE u32 bin_of(const LocalPairs&, Id id) { return id >= 0 && id < EXPERTS ? u32(id) : SKIPPED; }

DEVICE u32 bin_of(const LocalPairs& ids, const LocalPairs::Choice& choice) {
  return bin_of(ids, Id(ids.local_expert(choice)));
}

// Calls visit(pair, expert) for the valid pairs of a range, with several loads in flight.
template <class Visit>
DEVICE void for_each_pair(const LocalPairs& ids, u32 begin, u32 end, Visit visit) {
  constexpr int BATCH = FILTERED ? 2 : 8;  // its code is long, and a decode step has few pairs
  for (u32 first = begin + threadIdx.x; first < end; first += BATCH * THREADS) {
    decltype(load_id(ids, 0, 0)) batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) batch[i] = load_id(ids, first + i * THREADS, end);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 bin = bin_of(ids, batch[i]);
      if (bin != SKIPPED) visit(first + i * THREADS, bin);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
count_tiles(const __grid_constant__ LocalPairs ids, u32 tile_size, u32* table) {
  const u32 pairs = ids.count;
  __shared__ u32 counts[EXPERTS];
  for (u32 e = threadIdx.x; e < EXPERTS; e += THREADS) counts[e] = 0;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  const u32 begin = blockIdx.x * tile_size, end = min(begin + tile_size, pairs);
  for_each_pair(ids, begin, end, [&](u32, u32 expert) { atomicAdd(&counts[expert], 1u); });
  __syncthreads();
  for (u32 e = threadIdx.x; e < EXPERTS; e += THREADS) table[blockIdx.x * EXPERTS + e] = counts[e];
}

// One expert's pairs in each warp during one step, a byte for each warp.
struct alignas(WARPS) WarpCounts {
  u32 words[WARPS / 4];

  DEVICE void set(u32 warp, u32 count) { reinterpret_cast<u8*>(words)[warp] = count; }
  DEVICE u32 sum_before(u32 warp) const {
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < WARPS / 4; ++i) {
      const int bytes = min(max(int(warp) - 4 * i, 0), 4);
      sum = __dp4a(words[i], u32(0x01010101ull >> (32 - 8 * bytes)), sum);
    }
    return sum;
  }
};

struct Tally {
  WarpCounts step[BINS];
  u32 earlier[EXPERTS];  // pairs in earlier tiles
  u32 later[EXPERTS];    // pairs in this tile and those after it
  u32 next_slot[EXPERTS];
  u32 warp_totals[WARPS];
};

DEVICE void add_up_table(const u32* table, Tally& tally) {
  constexpr int SLICES = THREADS > EXPERTS ? THREADS / EXPERTS : 1, BATCH = 16;
  for (u32 item = threadIdx.x; item < SLICES * EXPERTS; item += THREADS) {
    const u32 expert = item % EXPERTS;
    u32 earlier = 0, total = 0;
    for (u32 first = item / EXPERTS; first < gridDim.x; first += BATCH * SLICES) {
      const u32* column = table + first * EXPERTS + expert;
      u32 batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        batch[i] = first + i * SLICES < gridDim.x ? column[i * SLICES * EXPERTS] : 0;
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        total += batch[i];
        if (first + i * SLICES < blockIdx.x) earlier += batch[i];
      }
    }
    atomicAdd(&tally.earlier[expert], earlier);
    atomicAdd(&tally.later[expert], total - earlier);
  }
}

// Sets each expert's first slot for this tile, and returns the number of valid pairs.
DEVICE u32 scan_experts(Tally& tally, u32* counts, u32* offsets) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = threadIdx.x * THREAD_EXPERTS;
  u32 own[THREAD_EXPERTS], own_total = 0;
#pragma unroll
  for (int i = 0; i < THREAD_EXPERTS; ++i) {
    own[i] = first + i < EXPERTS ? tally.earlier[first + i] + tally.later[first + i] : 0;
    own_total += own[i];
  }
  const u32 through = warp_inclusive_sum(own_total);
  if (lane == 31) tally.warp_totals[warp] = through;
  __syncthreads();
  const u32 warp_total = lane < WARPS ? tally.warp_totals[lane] : 0;
  u32 offset = through - own_total + __reduce_add_sync(ALL_LANES, lane < warp ? warp_total : 0);
  const u32 valid = __reduce_add_sync(ALL_LANES, warp_total);
#pragma unroll
  for (int i = 0; i < THREAD_EXPERTS; ++i) {
    const u32 expert = first + i;
    if (expert < EXPERTS) {
      tally.next_slot[expert] = offset + tally.earlier[expert];
      if (blockIdx.x == 0) counts[expert] = own[i], offsets[expert] = offset;
    }
    offset += own[i];
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) offsets[EXPERTS] = valid;
  return valid;
}

// `table` is null where the CTAs count for themselves. `tile_size` is a multiple of THREADS.
extern "C" __global__ void __launch_bounds__(THREADS)
place_pairs(const __grid_constant__ LocalPairs ids, u32 tile_size, const u32* table, u32* counts,
            u32* offsets, int* slots) {
  const u32 pairs = ids.count;
  __shared__ Tally tally;
  const u32 warp = threadIdx.x / 32;
  const u32 begin = blockIdx.x * tile_size, end = min(begin + tile_size, pairs);
  for (u32 e = threadIdx.x; e < EXPERTS; e += THREADS) {
    tally.step[e] = {};
    tally.earlier[e] = tally.later[e] = 0;
  }
  ids.prefetch_table();
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  auto id = load_id(ids, begin + threadIdx.x, end);
  if (table) {
    add_up_table(table, tally);
  } else {
    for_each_pair(ids, 0, pairs, [&](u32 pair, u32 expert) {
      atomicAdd(&(pair < begin ? tally.earlier : tally.later)[expert], 1u);
    });
  }
  __syncthreads();
  const u32 valid = scan_experts(tally, counts, offsets);

  // A step places one pair for each thread, after those of earlier warps and earlier lanes.
  for (u32 first = begin; first < end; first += THREADS) {
    const u32 pair = first + threadIdx.x, bin = bin_of(ids, id);
    id = load_id(ids, pair + THREADS, end);
    const u32 alike = match_any_by_ballot<BINS>(ALL_LANES, bin);
    const u32 rank = __popc(alike & lanemask_lt());
    if (rank == 0) tally.step[bin].set(warp, __popc(alike));
    __syncthreads();
    if (bin != SKIPPED) {
      slots[tally.next_slot[bin] + tally.step[bin].sum_before(warp) + rank] = pair;
    }
    if (pair >= valid && pair < end) slots[pair] = -1;
    if (first + THREADS >= end) break;
    __syncthreads();
    for (u32 e = threadIdx.x; e < EXPERTS; e += THREADS) {
      tally.next_slot[e] += tally.step[e].sum_before(WARPS);
      tally.step[e] = {};
    }
    __syncthreads();
  }
}
