// One token in a world of one: its router, both GEMMs and its sum in one launch, on every SM.
//
//   warps    do
//   0 .. 7   stream weights and multiply (one_token.cuh); compute logits; bring in x and the
//            intermediate rows
//   8        claims chunks of GEMM 1, polls the logits, and sums the pairs' results
//
// A CTA computes a few channels of GEMM 2 for all pairs, so it can sum them itself. It waits for
// GEMM 1 only when every chunk is claimed, so the launch ends however few CTAs are resident.
//
// Logits and intermediate values are their own flags: a reader polls them until none is UNWRITTEN,
// which saves a release, an atomic and an acquire. Launches take two sets in turn, and each resets
// the other set for the next.
//
// Its other constants are those of experts/sm90/constants.cuh, routing/ and the port.
#include "exchange/local/sum_port.cuh"
#include "experts/sm90/activation.cuh"
#include "experts/sm90/intermediate_fp8.cuh"
#include "one_token_router.cuh"
#include "quantize.cuh"

// A launch makes 2 * CTAS claims: the chunks, and then each CTA's one refusal. The counter wraps
// after two launches, and so also tells the set.
DEVICE u32 claim(const OneToken& p) { return atomicInc(p.claims, 4 * CTAS - 1); }

// By one lane. The next launch may claim before it waits for this one, so it may start only now.
DEVICE void claim_more_chunks(SharedStorage& s, const OneToken& p) {
  u32 count = 0;
  for (u32 chunk = s.chunks[0]; chunk < CTAS; chunk = claim(p) % (2 * CTAS)) {
    if (count++) s.chunks[count - 1] = chunk;
  }
  s.chunk_count = count;
  s.listed.arrive();
  pdl_launch_dependents();
}

// As __syncthreads(), which C++ allows only where all warps run the same code.
DEVICE void cta_barrier() { asm volatile("bar.sync 0;" ::: "memory"); }

// By one warp of each CTA.
DEVICE void reset_other_set(SharedStorage& s, const OneToken& p) {
  for (u32 i = 32 * blockIdx.x + lane_id(); i < SET_VECTORS; i += 32 * CTAS)
    p.sets[!s.set * SET_VECTORS + i] = {UNWRITTEN, UNWRITTEN, UNWRITTEN, UNWRITTEN};
}

// x goes through registers, so that its loads are in flight before the weights'.
struct TokenRow {
  static constexpr u32 VECTORS = HIDDEN / 8, PASSES = ceil_div(VECTORS, MATH_THREADS);
  uint4 vectors[PASSES];

  DEVICE void load(const uint4* x) {
#pragma unroll
    for (u32 i = 0, at = threadIdx.x; i < PASSES; ++i, at += MATH_THREADS)
      vectors[i] = at < VECTORS ? ld_global_v4(x + at) : uint4{};
  }

  DEVICE void store(SharedStorage& s) const {
#pragma unroll
    for (u32 i = 0, at = threadIdx.x; i < PASSES; ++i, at += MATH_THREADS) {
      if constexpr (SCALED) {
        QuantizedVector<Value, TO_FP8> quantized;
        quantized.quantize(vectors[i], group_peak<Value, 128>(vectors[i]));
        if (at < VECTORS) quantized.store<16>(s.operand, s.operand_scales, at);
      } else if (at < VECTORS) {
        reinterpret_cast<uint4*>(s.operand)[at] = vectors[i];
      }
    }
  }
};

// By the math warps, after they have written the B operand.
DEVICE void show_operand_to_wgmma() {
  fence_proxy_async_shared();
  first_warpgroups_sync<CONSUMERS>();
}

template <class G> DEVICE float with_bias(const OneToken& p, float product, u32 first_row) {
  if constexpr (!G::HAS_BIAS) return product;
  return product + to_float((G::SECOND ? p.down_bias : p.gate_up_bias)[first_row + lane_id() / 4]);
}

// By a whole warp. Lane 4 i has channel i, and 16-bit channels go two to a word.
DEVICE void store_intermediate(u32* set, const Groups& groups, u32 h, float value) {
  const u32 at = groups.pair[h] * INTERMEDIATE + groups.channel[h] + lane_id() / 4;
  if constexpr (SCALED) {
    if (lane_id() % 4 == 0) st_relaxed_gpu(set + at, __float_as_uint(value));
  } else {
    const u32 both = pack_pair<Value>(value, __shfl_down_sync(ALL_LANES, value, 4));
    if (lane_id() % 8 == 0) st_relaxed_gpu(set + at / 2, both);
  }
}

DEVICE void finish_gemm1(SharedStorage& s, const OneToken& p, const Groups& groups,
                         float2 products) {
  u32* set = reinterpret_cast<u32*>(p.sets + s.set * SET_VECTORS);
  const float first = with_bias<Gemm1>(p, products.x, groups.row[0]);
  const float second = with_bias<Gemm1>(p, products.y, groups.row[1]);
  store_intermediate(set, groups, 0, Gemm1::GATED ? activate(first, second) : squared_relu(first));
  if (!Gemm1::GATED) store_intermediate(set, groups, 1, squared_relu(second));
}

DEVICE bool is_written(uint4 v) { return max(max(v.x, v.y), max(v.z, v.w)) != UNWRITTEN; }

// Every CTA takes all the rows, 8 values to a thread. No CTA of GEMM 1 had the 128 values that
// share a scale in FP8, so they are quantised here.
DEVICE void load_intermediate(SharedStorage& s, const OneToken& p, u32 pairs) {
  constexpr u32 PER_ROW = INTERMEDIATE / 8, LOADS = SCALED ? 2 : 1, BATCH = 4;
  const uint4* set = p.sets + s.set * SET_VECTORS;
#pragma unroll 1
  for (u32 first = 0; first < pairs * PER_ROW; first += BATCH * MATH_THREADS) {
    uint4 loaded[BATCH][LOADS] = {};
    const auto item_of = [&](u32 i) { return first + i / LOADS * MATH_THREADS + threadIdx.x; };
#pragma unroll
    for (u32 i = 0; i < BATCH * LOADS; ++i)
      if (item_of(i) < pairs * PER_ROW) loaded[i / LOADS][i % LOADS].x = UNWRITTEN;
    spin_until([&] {
#pragma unroll
      for (u32 i = 0; i < BATCH * LOADS; ++i) {
        uint4& vector = loaded[i / LOADS][i % LOADS];
        if (!is_written(vector)) vector = ld_relaxed_gpu(set + LOADS * item_of(i) + i % LOADS);
      }
      bool complete = true;
#pragma unroll
      for (u32 i = 0; i < BATCH * LOADS; ++i) complete &= is_written(loaded[i / LOADS][i % LOADS]);
      return __all_sync(ALL_LANES, complete);
    });
#pragma unroll
    for (u32 i = 0; i < BATCH && i * MATH_THREADS < TOP_K * PER_ROW; ++i) {
      const u32 item = first + i * MATH_THREADS + threadIdx.x, pair = item / PER_ROW;
      const u32 byte = item % PER_ROW * 8 * OPERAND_BYTES, atom = byte / 128;
      u8* target = s.operand + atom * INTERMEDIATE_ATOM_BYTES + pair * 128;
      target += byte % 128 ^ pair % 8 * 16;
      if constexpr (SCALED) {
        float values[8];
        memcpy(values, loaded[i], sizeof loaded[i]);
        const EightCodes eight(values);
        if (pair >= pairs) continue;
        *reinterpret_cast<uint2*>(target) = eight.codes;
        float* scales = s.operand_scales + ATOMS<Gemm1> + pair * ATOMS<Gemm2>;
        if (byte % 128 == 0) scales[atom] = eight.scale;
      } else if (pair < pairs) {
        *reinterpret_cast<uint4*>(target) = loaded[i][0];
      }
    }
  }
}

DEVICE void finish_gemm2(SharedStorage& s, const OneToken& p, const Groups& groups, u32 h,
                         float product) {
  Value* results = reinterpret_cast<Value*>(s.results[groups.pair[h]]) + groups.channel[h];
  results[lane_id() / 4] = from_float<Value>(with_bias<Gemm2>(p, product, groups.row[h]));
}

// By the math warps, which end at the CTA's barrier.
DEVICE void run_gemms(SharedStorage& s, const OneToken& p, const Schedule& schedule,
                      WeightStream& stream) {
  for (Position at;; ++at.tile) {
    const bool exists = schedule.settle(at);
    const bool begins_gemm2 = at.in_gemm2 && at.tile == 0;
    if (!exists && !begins_gemm2) break;
    const Groups groups = schedule.groups(at);
    GroupScales scales;
    scales.load(p, at, groups, 0);
    if (begins_gemm2) {
      first_warpgroups_sync<CONSUMERS>();  // x is no longer needed
      stream.fill(true);
      load_intermediate(s, p, schedule.pairs);
      show_operand_to_wgmma();
    }
    if (!exists) break;
    const float2 products = stream.multiply(at, groups, scales);
    if (at.in_gemm2) {
      if (stream.holds(at, groups, 0)) finish_gemm2(s, p, groups, 0, products.x);
      if (stream.holds(at, groups, 1)) finish_gemm2(s, p, groups, 1, products.y);
    } else if (groups.row[0] != Groups::NONE) {
      finish_gemm1(s, p, groups, products);
    }
    __syncwarp();
  }
  cta_barrier();
}

// Each lane's copy of the served pairs' weights.
struct PairWeights {
  float of[TOP_K];

  DEVICE PairWeights(const Schedule& schedule, float own) {
    u32 lanes = schedule.served_lanes;
#pragma unroll
    for (float& weight : of) weight = __shfl_sync(ALL_LANES, own, pop_lowest_bit(lanes));
  }
};

extern "C" __global__ void __launch_bounds__(MATH_THREADS + 32, 1)
    one_token(const __grid_constant__ WeightMaps maps, const __grid_constant__ OneToken p,
              const __grid_constant__ LocalPairs pairs,
              const __grid_constant__ LocalCombine call) {
  extern __shared__ __align__(1024) u8 smem[];
  SharedStorage& s = *reinterpret_cast<SharedStorage*>(smem);
  const TokenLogits token_logits(p);
  const u32 warp = warp_uniform(warp_id());
  const bool is_math = warp < MATH_WARPS, leads = threadIdx.x == MATH_THREADS;
  if (is_math && elect_one_sync()) {
    init_all(s.full[warp], 1);
    if (warp < 2) prefetch_tensormap(warp ? maps.down : maps.gate_up);
  }
  if (leads) {
    s.listed.init(1);
    const u32 first = claim(p);
    s.chunks[0] = first % (2 * CTAS), s.set = first / (2 * CTAS);
  }
  pairs.prefetch_table();
  pdl_wait();

  const bool routes = p.router.weight;
  LocalPairs::Choice choice = pairs.load(lane_id(), !routes);
  TokenRow x;
  if (is_math) x.load(p.x);
  selection::Selection chosen;
  if (routes) {
    token_logits.gather(s);
    // Every warp selects for itself, which is quicker than passing the result on.
    chosen = {s.logits, static_cast<const selection::Bias*>(p.router.bias)};
    choice.low = chosen.expert;
  } else {
    __syncthreads();
  }
  const int local_expert = pairs.local_expert(choice);
  const Schedule schedule(s, local_expert);
  WeightStream stream(s, maps, p, schedule);

  if (is_math) {
    stream.fill(false);
    x.store(s);
    show_operand_to_wgmma();
    return run_gemms(s, p, schedule, stream);
  }

  if (leads) claim_more_chunks(s, p);
  __syncwarp();
  float weight = 0;
  if (routes) {
    weight = chosen.weight(s.logits, p.router.scale);
  } else if (lane_id() < TOP_K) {
    const u32 bits = load_float_bits(call.weights, call.weight_type, lane_id());
    weight = float_of_bits(bits, call.weight_type);
  }
  if (blockIdx.x == 0) call.account(pairs.id(choice), choice.on, local_expert >= 0, 0);
  const bool token_is_on = __any_sync(ALL_LANES, choice.on);
  reset_other_set(s, p);
  __syncwarp();
  const PairWeights weights(schedule, weight);
  cta_barrier();
  LocalCombine::Sum sum;
#pragma unroll
  for (u32 pair = 0; pair < TOP_K; ++pair) {
    const uint4& result = s.results[pair][lane_id() % CTA_VECTORS];
    if (pair < schedule.pairs) sum.add({result}, weights.of[pair]);
  }
  if (lane_id() < schedule.vectors()) call.finish(sum, token_is_on, 0, 0, schedule.first_vector());
}
