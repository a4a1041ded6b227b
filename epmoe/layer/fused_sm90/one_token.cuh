// One token's work, cut finely enough for every SM, and the weights' way through a math warp.
//
// A group is 8 consecutive weight rows. A warp's 16 rows of a wgmma are two groups, of any experts,
// so a tile of the CTA's 8 math warps has 16. Each warp loads its groups into a ring of its own.
#pragma once
#include "experts/sm90/scheduler.cuh"
#include "routing/logits.cuh"
#include "routing/selection.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"
#include "warp.cuh"

constexpr u32 TOP_K = JIT_TOP_K;
constexpr u32 CTAS = JIT_CTAS;  // the grid
static_assert(32 % K_ATOMS == 0 && TOP_K <= 16 && CONSUMERS == 2 && sizeof(Value) == 2);

constexpr u32 MATH_WARPS = 4 * CONSUMERS, MATH_THREADS = 32 * MATH_WARPS;
constexpr u32 STAGES = MAX_STAGES, GROUP_BYTES = K_ATOMS * 1024;
// Of a row, which is a whole number of 128-byte swizzle atoms. In FP8 an atom has one scale.
template <class G> constexpr u32 ATOMS = (G::SECOND ? INTERMEDIATE : HIDDEN) * OPERAND_BYTES / 128;

// GEMM 1's unit is one warp's rows: 8 gate rows and their up rows, or 16 rows of an ungated expert.
constexpr u32 UNIT_CHANNELS = Gemm1::GATED ? 8 : 16, PAIR_UNITS = INTERMEDIATE / UNIT_CHANNELS;
// GEMM 1 is cut into CTAS chunks. GEMM 2's channels, in vectors of 8, are divided among the CTAs.
constexpr u32 CHUNK_TILES = ceil_div(TOP_K * PAIR_UNITS, CTAS * MATH_WARPS);
constexpr u32 OUT_VECTORS = HIDDEN / 8, CTA_VECTORS = ceil_div(OUT_VECTORS, CTAS);
static_assert(CTA_VECTORS <= 32);

// GEMM 2's B operand has a swizzled row for each pair.
constexpr u32 INTERMEDIATE_ATOM_BYTES = ceil_div(TOP_K, 8) * 1024;
constexpr u32 X_KIB = ceil_div(ATOMS<Gemm1>, 8);
constexpr u32 INTERMEDIATE_KIB = ATOMS<Gemm2> * INTERMEDIATE_ATOM_BYTES / 1024;
constexpr u32 OPERAND_KIB = X_KIB > INTERMEDIATE_KIB ? X_KIB : INTERMEDIATE_KIB;

// A set is the intermediate rows [pair, I], in fp32 if they have yet to be quantised, then the
// logits in fp32.
constexpr u32 INTERMEDIATE_VECTORS = TOP_K * INTERMEDIATE / (SCALED ? 4 : 8);
constexpr u32 SET_VECTORS = INTERMEDIATE_VECTORS + ceil_div(logits::EXPERTS, 4);

struct WeightMaps {
  TensorMap gate_up, down;  // (an atom's values, rows of all experts, atoms)
};

struct OneToken {
  const uint4* x;
  const Value* gate_up_bias;
  const Value* down_bias;
  const float* gate_up_scales;
  const float* down_scales;
  RouterParams router;  // with no weight if the caller has routed
  uint4* sets;          // two, of what CTAs pass to each other
  u32* claims;          // zero before the first launch
};

struct SharedStorage {
  // x, and later the intermediate rows. wgmma reads a little past it, into columns that are unused.
  u8 operand[OPERAND_KIB * 1024];
  u8 weights[STAGES][MATH_WARPS][2][GROUP_BYTES];
  uint4 results[TOP_K][CTA_VECTORS];
  alignas(16) selection::Logit logits[logits::EXPERTS];
  float own_logits[MATH_WARPS];
  MBarrier full[MATH_WARPS][STAGES];
  MBarrier listed;  // `chunks` is complete
  float operand_scales[!SCALED ? 1 : ATOMS<Gemm1> + TOP_K * ATOMS<Gemm2> + K_ATOMS];
  u32 chunks[CTAS], chunk_count;  // of GEMM 1, that this CTA has claimed
  u32 set;                        // of `sets`
};
static_assert(sizeof(SharedStorage) <= SMEM_BYTES);

// A math warp's two groups in one tile. Pairs are numbered among those that this rank serves.
struct Groups {
  static constexpr u32 NONE = ~0u;
  u32 row[2];  // the first, among the rows of all experts
  u32 pair[2];
  u32 channel[2];  // the first: in GEMM 1 of the pair, in GEMM 2 of this CTA
};

// A CTA's tiles are those of its chunks of GEMM 1, and then those of its channels of GEMM 2.
struct Position {
  bool in_gemm2 = false;
  u32 tile = 0;

  DEVICE u32 atoms() const { return in_gemm2 ? ATOMS<Gemm2> : ATOMS<Gemm1>; }
};

// Which groups are whose. Each warp has a copy, with the k-th pair in lane k.
class Schedule {
 public:
  u32 served_lanes, pairs;

  DEVICE Schedule(SharedStorage& s, int local_expert)
      : served_lanes(__ballot_sync(ALL_LANES, local_expert >= 0)), pairs(__popc(served_lanes)),
        s(s), local_expert(local_expert),
        own_pair(local_expert < 0 ? ~0u : __popc(served_lanes & lanemask_lt())) {}

  static DEVICE u32 first_vector() { return blockIdx.x * OUT_VECTORS / CTAS; }
  static DEVICE u32 vectors() { return (blockIdx.x + 1) * OUT_VECTORS / CTAS - first_vector(); }

  // Moves on to GEMM 2 if GEMM 1 has no such tile. False if neither has.
  DEVICE bool settle(Position& at) const {
    if (!at.in_gemm2 && !has_gemm1_tile(at.tile)) at = {true, 0};
    return !at.in_gemm2 || 2 * MATH_WARPS * at.tile < vectors() * pairs;
  }

  DEVICE Groups groups(const Position& at) const {
    return at.in_gemm2 ? gemm2_groups(at.tile) : gemm1_groups(at.tile);
  }

 private:
  SharedStorage& s;
  int local_expert;
  u32 own_pair;

  // The first chunk needs no wait for later claims.
  DEVICE bool has_gemm1_tile(u32 n) const {
    if (n < CHUNK_TILES) return warp_uniform(s.chunks[0]) < CTAS;
    s.listed.wait(0);
    return n / CHUNK_TILES < warp_uniform(s.chunk_count);
  }

  DEVICE Groups gemm1_groups(u32 n) const {
    constexpr u32 TILES = CTAS * CHUNK_TILES;
    const u32 tile = s.chunks[n / CHUNK_TILES] * CHUNK_TILES + n % CHUNK_TILES;
    const u32 units = pairs * PAIR_UNITS, unit = tile * units / TILES + warp_id();
    const u32 pair = unit / PAIR_UNITS, channel = unit % PAIR_UNITS * UNIT_CHANNELS;
    const u32 row = expert_of(pair) * (Gemm1::GATED ? 2 : 1) * INTERMEDIATE + channel;
    if (unit >= (tile + 1) * units / TILES) return {{Groups::NONE, Groups::NONE}};
    return {{row, row + (Gemm1::GATED ? INTERMEDIATE : 8)}, {pair, pair}, {channel, channel + 8}};
  }

  DEVICE Groups gemm2_groups(u32 n) const {
    Groups groups;
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      const u32 unit = 2 * (MATH_WARPS * n + warp_id()) + h, pair = unit / max(vectors(), 1u);
      groups.pair[h] = min(pair, TOP_K - 1), groups.channel[h] = 8 * (unit - pair * vectors());
      const u32 row = expert_of(pair) * HIDDEN + 8 * first_vector() + groups.channel[h];
      groups.row[h] = pair < pairs ? row : Groups::NONE;
    }
    return groups;
  }

  DEVICE u32 expert_of(u32 pair) const {
    return __reduce_or_sync(ALL_LANES, own_pair == pair ? local_expert : 0);
  }
};

// The FP8 scales of a warp's two groups, for 32 atoms from `first` on, with one in each lane.
struct GroupScales {
  float of[2];

  DEVICE void load(const OneToken& p, const Position& at, const Groups& groups, u32 first) {
    const float* scales = at.in_gemm2 ? p.down_scales : p.gate_up_scales;
#pragma unroll
    for (u32 h = 0; h < 2 * SCALED; ++h) {
      const u32 atom = first + lane_id(), row = groups.row[h];
      of[h] = atom < at.atoms() && row != Groups::NONE ? scales[row / 128 * at.atoms() + atom] : 0;
    }
  }
};

// A math warp's ring. Its loads run up to STAGES steps ahead of its wgmmas.
class WeightStream {
 public:
  DEVICE WeightStream(SharedStorage& s, const WeightMaps& maps, const OneToken& p,
                      const Schedule& schedule)
      : s(s), maps(maps), p(p), schedule(schedule), warp(warp_uniform(warp_id())) {}

  // All CTAs wait for the slowest one's GEMM 1. So until a CTA has finished its own, a warp loads
  // only the first step of GEMM 2, and only when its ring has run dry.
  DEVICE void fill(bool gemm1_is_done) {
#pragma unroll 1
    while (in_flight < STAGES && find_next_step()) {
      if (next.in_gemm2 && !gemm1_is_done && in_flight) return;
      load_step();
    }
  }

  // The products of both groups, each valid in the lanes where `holds` says so. They are summed as
  // the main loops of experts/sm90 sum them, and so have their bits.
  DEVICE float2 multiply(const Position& at, const Groups& groups, GroupScales of_weights) {
    constexpr bool WHOLE_STEPS = ATOMS<Gemm1> % K_ATOMS + ATOMS<Gemm2> % K_ATOMS == 0;
    AccumulatorN16 acc[SCALED ? K_ATOMS : 1] = {};
    float totals[2] = {};
    const u32 end = at.atoms(), start = smem_address(s.operand);
    const u32 columns[2] = {column(at, groups, 0), column(at, groups, 1)};
    const float* scales = s.operand_scales + at.in_gemm2 * ATOMS<Gemm1>;
    const u64 operand = at.in_gemm2 ? wgmma_descriptor(start) : wgmma_vector_descriptor(start);
    const u32 atom_step = (at.in_gemm2 ? INTERMEDIATE_ATOM_BYTES : 128) / 16;
#pragma unroll 1
    for (u32 first = 0; first < end; first += K_ATOMS) {
      if (SCALED && first && first % 32 == 0) of_weights.load(p, at, groups, first);
      s.full[warp][stage].wait(parity);
      const u32 weights = smem_address(s.weights[stage][warp / 4 * 4]);
      float factors[K_ATOMS][2];
#pragma unroll
      for (u32 i = 0; i < K_ATOMS; ++i) {
        const u32 atom = first + i;
        if (!WHOLE_STEPS && atom >= end) break;
        const u64 a = wgmma_descriptor(weights + 1024 * i, GROUP_BYTES);
        const u64 b = operand + atom * atom_step;
        if constexpr (SCALED) {
          wgmma_fp8(acc[i], a, b);
        } else {
          wgmma_16bit<Value, 16>(acc[0], a, b, atom);
        }
      }
#pragma unroll
      for (u32 i = 0; i < 2 * K_ATOMS * SCALED; ++i) {
        const float of_row = scales[columns[i % 2] * ATOMS<Gemm2> + first + i / 2];
        const float of_group = __shfl_sync(ALL_LANES, of_weights.of[i % 2], first + i / 2);
        factors[i / 2][i % 2] = __fmul_rn(of_group, of_row);
      }
      wgmma_wait_all();
#pragma unroll
      for (AccumulatorN16& partial : acc) fence_accumulator(partial);
#pragma unroll
      for (u32 i = 0; i < 2 * K_ATOMS * SCALED; ++i) {
        if (!WHOLE_STEPS && first + i / 2 >= end) break;
        const float partial = wanted(acc[i / 2], columns[i % 2], i % 2);
        totals[i % 2] = __fmaf_rn(partial, factors[i / 2][i % 2], totals[i % 2]);
      }
      if (++stage == STAGES) stage = 0, parity ^= 1;
      --in_flight;
      fill(at.in_gemm2);
    }
    if (SCALED) return {totals[0], totals[1]};
    return {wanted(acc[0], columns[0], 0), wanted(acc[0], columns[1], 1)};
  }

  // Whether this lane has the product of row lane / 4 of group h.
  static DEVICE bool holds(const Position& at, const Groups& groups, u32 h) {
    return groups.row[h] != Groups::NONE && lane_id() % 4 == column(at, groups, h) % 8 / 2;
  }

 private:
  SharedStorage& s;
  const WeightMaps& maps;
  const OneToken& p;
  const Schedule& schedule;
  u32 warp, stage = 0, parity = 0;
  // Where the loads are.
  Position next;
  u32 rows[2], atom = 0, atoms = 0, in_flight = 0;

  static DEVICE u32 column(const Position& at, const Groups& groups, u32 h) {
    return at.in_gemm2 ? groups.pair[h] : 0;
  }

  static DEVICE float wanted(const AccumulatorN16& acc, u32 column, u32 h) {
    const float low = column % 2 ? acc[2 * h + 1] : acc[2 * h];
    return TOP_K <= 8 || column < 8 ? low : column % 2 ? acc[2 * h + 5] : acc[2 * h + 4];
  }

  DEVICE bool find_next_step() {
    if (atom < atoms) return true;
    if (!schedule.settle(next)) return false;
    const Groups groups = schedule.groups(next);
    rows[0] = warp_uniform(groups.row[0]), rows[1] = warp_uniform(groups.row[1]);
    ++next.tile, atom = 0, atoms = next.atoms();
    return true;
  }

  // A group that is NONE keeps whatever its stage holds, which is harmless: rows do not mix.
  DEVICE void load_step() {
    const u32 target = (stage + in_flight++) % STAGES;
    const TensorMap& map = next.in_gemm2 ? maps.down : maps.gate_up;
    MBarrier& full = s.full[warp][target];
    if (elect_one_sync()) {
      full.arrive_expect_tx(GROUP_BYTES * ((rows[0] != Groups::NONE) + (rows[1] != Groups::NONE)));
#pragma unroll
      for (u32 h = 0; h < 2; ++h) {
        const u32 group = smem_address(s.weights[target][warp][h]);
        if (rows[h] != Groups::NONE)
          tma_load(group, map, full, 0, rows[h], atom, l2_cache_policy(true));
      }
    }
    atom += K_ATOMS;
  }
};
