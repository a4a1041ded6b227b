// From a stage's narrow weights to wgmma's 16-bit A fragments, for one warp's 16 rows of a slice.
//
// `load` reads an atom, which is two groups of 32 weights along K, and `decode` widens one group.
// Within the dtype's range, a result is exactly the dequantised weight divided by SUM_FACTOR. Codes
// are masked into the lowest bits of a float, where subnormals make them linear, and one
// multiplication does the rest.
#pragma once
#include "experts/sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

constexpr bool IS_BF16 = same_type<Value, bf16>;

// On two 16-bit values at a time.
DEVICE u32 times(u32 a, u32 b) {
  if constexpr (IS_BF16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (!IS_BF16) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 times_plus(u32 a, u32 b, u32 c) {
  if constexpr (IS_BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if constexpr (!IS_BF16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__host__ __device__ constexpr u32 twice(u32 bits) { return bits * 0x10001; }
__host__ __device__ constexpr u32 power_of_two(int exponent) {
  return twice(IS_BF16 ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

// One half in both. ptxas folds this into the operand of the instruction that uses it.
DEVICE u32 both_from(u32 pair, u32 half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// For the order of packing.py. `Codes` widens one word, with the scales of its atom.
template <class Codes> class StripDecoder {
  static constexpr u32 CODE_BYTES = 8 * WEIGHT_ATOM_BYTES, SCALE_BYTES = 8 * SCALE_ATOM_BYTES;
  u32 codes, scales;  // offsets in a stage

 public:
  // In bf16 a factor that undoes the subnormals' 2^-126 would overflow for any scale above 2.
  static constexpr float SUM_FACTOR = IS_BF16 ? 0x1p32f : 1;

  struct Atom {
    u32 words[4];   // [group][strip]
    u32 scales[2];  // [strip], with a group's in each half
  };

  DEVICE explicit StripDecoder(u32 first_row) {
    const u32 lane = threadIdx.x % 32, strip = first_row / 8;
    codes = (strip + lane / 8 % 2) * K_ATOMS * CODE_BYTES + lane / 16 * 128 + lane % 8 * 16;
    scales = STRIP_CODE_BYTES + strip * K_ATOMS * SCALE_BYTES + lane / 4 * SCALE_ATOM_BYTES;
  }

  DEVICE Atom load(SharedStorage& s, const PipelineState& pipe, u32 atom, u32 slice) const {
    Atom loaded;
    const u32 stage = pipe.strips(s), place = 8 * slice * K_ATOMS + atom;
    ldmatrix(loaded.words, stage + codes + place * CODE_BYTES);
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      const u32 address = stage + scales + (place + h * K_ATOMS) * SCALE_BYTES;
      loaded.scales[h] = ld_shared<SCALE_ATOM_BYTES>(address);
    }
    return loaded;
  }

  DEVICE void decode(const Atom& atom, u32 group, Fragment (&fragments)[2]) const {
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      u32 pairs[4];
      Codes::widen(atom.words[2 * group + h], atom.scales[h], group, pairs);
#pragma unroll
      for (u32 j = 0; j < 4; ++j) fragments[j / 2][j % 2 * 2 + h] = pairs[j];
    }
  }
};

struct E2m1Codes {
  static DEVICE void widen(u32 word, u32 exponents, u32 group, u32 (&pairs)[4]) {
    // The multiplication gathers the bits that three rotations leave over.
    const u32 placed[4] = {word, __funnelshift_r(word, word, 3), __funnelshift_r(word, word, 6),
                           (word & twice(0x1b)) * 0x1084};
    u32 factors = __byte_perm(exponents, 0, 0x4140) << 7;  // the scales, as bf16
    if constexpr (IS_BF16) {
      factors += twice((126 - 32) << 7);
    } else {
      factors = pack_fp16x2(__uint_as_float(factors << 16), __uint_as_float(factors & ~0xffffu));
    }
#pragma unroll
    for (u32 j = 0; j < 4; ++j) {
      u32 tiny = placed[j] & twice(0x81c0);  // in bf16, the values times 2^-126
      if constexpr (!IS_BF16) tiny = times(tiny * 9 & twice(0x8e00), power_of_two(14));
      pairs[j] = times(tiny, both_from(factors, group));
    }
  }
};

struct Int4Codes {
  static DEVICE void widen(u32 word, u32 scales, u32 group, u32 (&pairs)[4]) {
    const u32 scale = both_from(scales, group);
    // In bf16: the factors of the codes in bits 0 to 3 and 4 to 7, where the least subnormal is
    // 2^-133; and -8 times the scale.
    const u32 factors = times(scale, power_of_two(133 - 32) - (4 << 7 << 16));
    const u32 offset = times(scale, power_of_two(3 - 32) | twice(0x8000));
#pragma unroll
    for (u32 j = 0; j < 4; ++j) {
      const int shift = j % 2 * 4;
      const u32 tiny = word >> j / 2 * 8 & twice(15 << shift);
      if constexpr (IS_BF16) {
        pairs[j] = times_plus(tiny, both_from(factors, j % 2), offset);  // so it is rounded once
      } else {
        // In the mantissa of 1024 the bits count units. -1032 and -72 take that and the 8 away.
        const u32 minus = twice(shift ? 0xd480 : 0xe408);
        const u32 value = times_plus(tiny | power_of_two(10), power_of_two(-shift), minus);
        pairs[j] = times(value, scale);
      }
    }
  }
};

using Mxfp4 = StripDecoder<E2m1Codes>;
using Int4 = StripDecoder<Int4Codes>;

// e4m3 rows in their own order, under the 64-byte swizzle. The epilogue applies their scales.
class ChannelFp8 {
  u32 offset;  // in an atom, of the lane's first pair

 public:
  static constexpr float SUM_FACTOR = 1;

  struct Atom {
    u32 start;
  };

  DEVICE explicit ChannelFp8(u32 first_row) {
    const u32 row = first_row + threadIdx.x % 32 / 4;
    offset = row * 64 + row / 2 % 4 * 16 + threadIdx.x % 4 * 2;
  }

  DEVICE Atom load(SharedStorage& s, const PipelineState& pipe, u32 atom, u32 slice) const {
    return {pipe.weights(s, atom) + slice * 64 * 64};
  }

  DEVICE void decode(const Atom& atom, u32 group, Fragment (&fragments)[2]) const {
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 chunk = offset ^ 16 * (2 * group + i / 4);
      const u16 codes = ld_shared<2>(atom.start + chunk + i % 2 * 8 * 64 + i / 2 % 2 * 8);
      u32 pair = unpack_e4m3x2(codes);
      if constexpr (IS_BF16) pair = pack_bf16x2(fp16_to_float(pair), fp16_to_float(pair >> 16));
      fragments[i / 4][i % 4] = pair;
    }
  }
};
