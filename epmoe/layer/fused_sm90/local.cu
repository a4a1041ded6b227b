// Both GEMMs of a world of one. They gather their rows straight from x, and store each result as
// the row of its pair. With few pairs this kernel then sums them too; otherwise a combine follows.
//
// Its constants are those of experts/sm90/constants.cuh and of the port. cta.cuh has its warp roles
// and barriers.
#include "exchange/local/sum_port.cuh"
#include "experts/sm90/cta.cuh"
#include "gather.cuh"

constexpr u32 TOP_K = JIT_TOP_K;
constexpr u32 LOCAL_EXPERTS = JIT_LOCAL_EXPERTS;

static_assert(GATHERED && CLUSTER == 1 && SORTED_PAIRS <= CTA_THREADS);
static_assert(SORTED_PAIRS <= CACHED_RUNS);

struct LocalRows {
  const u8* x;  // a row for each token, quantised if the weights want that
  const float* scales;
  // From `group_by_expert`. If null, there are at most SORTED_PAIRS pairs, and each CTA sorts them.
  const int* offsets;
  const int* slots;
  Value* results;
  u32* progress;  // finished tiles, then CTAs that have seen all of them; a launch leaves both zero
};

// As inbox.cuh's `Inbox`, with one source.
struct LocalInbox {
  static constexpr bool CACHED = LOCAL_EXPERTS <= CACHED_RUNS;
  const LocalRows& given;
  int2* cache;
  const int* slots;
  u32 sorted;  // the number of pairs, if this CTA has sorted them; otherwise 0

  struct Pair {
    u32 number;  // token * TOP_K + k

    DEVICE u32 slot() const { return number / TOP_K; }
  };

  struct PairFinder {
    const int* slots;
    u32 rows;

    // The pairs are sorted by expert, so their order is that of the rows.
    DEVICE PairFinder(const LocalInbox& inbox, const Tile& tile)
        : slots(inbox.slots + tile.first_row), rows(tile.rows) {}

    DEVICE Pair operator()(u32 row) const { return {u32(slots[min(row, rows - 1)])}; }
  };

  DEVICE int read_count(u32 expert) const {
    return given.offsets[expert + 1] - given.offsets[expert];
  }

  // The scheduler walks its list twice, 32 entries at a time: over 1 us for 128 experts. So a few
  // pairs get an entry each, in sorted order. One of an expert's entries holds
  // (expert << 16) | count, and its others hold 0.
  DEVICE u32 size() const { return sorted ? sorted : LOCAL_EXPERTS; }
  DEVICE u32 expert(u32 entry) const { return sorted ? cache[entry].y >> 16 : entry; }
  DEVICE int operator()(u32 entry) const {
    return sorted ? cache[entry].y & 0xffff : CACHED ? cache[entry].x : read_count(entry);
  }

  DEVICE const u8* rows() const { return given.x; }
  DEVICE const float* scales() const { return given.scales; }
  DEVICE Value* result_row(const Pair& pair) const {
    return given.results + u64(pair.number) * HIDDEN;
  }
};

// By the whole CTA, with a pair in each thread; the cached counts start at zero. A pair's place is
// the number of pairs before it in the order (expert, pair number), so every CTA finds the same.
DEVICE void sort_pairs(SharedStorage& s, const Params& p, const LocalPairs& pairs) {
  u32* keys = reinterpret_cast<u32*>(s.staging);
  const int expert = pairs.local_expert(pairs.load(threadIdx.x));
  const u32 key = expert < 0 ? ~0u : expert * SORTED_PAIRS + threadIdx.x;
  if (threadIdx.x < SORTED_PAIRS) keys[threadIdx.x] = key;
  const bool speaks = expert >= 0 && atomicAdd(&s.runs[expert].x, 1) == 0;  // for its expert
  __syncthreads();
  if (expert >= 0) {
    u32 place = 0;
#pragma unroll 4
    for (u32 i = 0; 4 * i < pairs.count; ++i) {
      const uint4 four = reinterpret_cast<const uint4*>(keys)[i];
      place += (four.x < key) + (four.y < key) + (four.z < key) + (four.w < key);
    }
    s.inbox[place] = threadIdx.x;
    if (speaks) s.runs[place].y = expert << 16 | s.runs[expert].x;
    // With a token or two, CTAs are bound by their own loads, which a prefetch would delay.
    if (place == 0 && pairs.count > 16) prefetch_first_weights(p, expert);
  }
}

// By the consumers, once their CTA has stored its `own` tiles and has been refused another. So all
// tiles are claimed, and the wait ends however few CTAs are resident.
DEVICE void sum_results(const SharedStorage& s, const LocalPairs& pairs, const LocalCombine& call,
                        u32* progress, u32 own) {
  const u32 all = s.tiles[own % QUEUE].m_block, step = 4 * CONSUMERS * gridDim.x;
  u32 index = warp_id() * gridDim.x + blockIdx.x;
  first_warpgroups_sync<CONSUMERS>();
  // The last warp is the least likely to have an item, whose loads would delay it.
  const bool leads = threadIdx.x == 128 * CONSUMERS - 1;
  if (leads) red_release_gpu_add(progress, own);
  SumItem item(pairs, call, index);
  // With pauses, or the polls would delay the additions.
  const auto done = [&] { return ld_acquire_gpu(progress) == all || (__nanosleep(200), false); };
  if (leads) spin_until(done);
  __syncwarp();
  first_warpgroups_sync<CONSUMERS>();
  if (leads && atomicInc(progress + 1, gridDim.x - 1) == gridDim.x - 1) *progress = 0;
  __syncwarp();
  while (item.sum(call) && (index += step) < call.tokens * SumItem::PER_TOKEN)
    item = {pairs, call, index};
}

extern "C" __global__ void __launch_bounds__(CTA_THREADS, 1)
    local_experts(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params p,
                  const __grid_constant__ LocalPairs pairs,
                  const __grid_constant__ LocalRows rows,
                  const __grid_constant__ LocalCombine call) {
  const bool sorts = LocalInbox::CACHED && !rows.offsets;
  // With many pairs, the first experts are likely to get some.
  if (threadIdx.x == CTA_THREADS - 1 && !sorts) prefetch_first_weights(p);
  SharedStorage& s = prepare_cta(maps);
  const LocalInbox inbox = {rows, s.runs, sorts ? s.inbox : rows.slots,
                            sorts ? pairs.count : 0};
  if (sorts) {
    for (u32 i = threadIdx.x; i < CACHED_RUNS; i += CTA_THREADS) s.runs[i] = {};
    pairs.prefetch_table();
    __syncthreads();
  }
  pdl_wait();
  pdl_launch_dependents();
  const u32 first_index = claim_tile_index(p);
  if (sorts) {
    sort_pairs(s, p, pairs);
  } else if (LocalInbox::CACHED) {
    for (u32 i = threadIdx.x; i < LOCAL_EXPERTS; i += CTA_THREADS)
      s.runs[i].x = inbox.read_count(i);
  }
  __syncthreads();
  const auto gather_rows = [&](u32 warp) { gather(s, maps, p, inbox, warp); };
  run_cta(s, maps, p, inbox, first_index, gather_rows, [&](u32 own) {
    if (sorts) sum_results(s, pairs, call, rows.progress, own);
  });
}
