// The float types that kernels take, and their conversion to and from fp32.
#pragma once
#include "ptx.cuh"

struct bf16 { u16 bits; };
struct fp16 { u16 bits; };

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

DEVICE float to_float(float value) { return value; }
DEVICE float to_float(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float to_float(fp16 value) { return fp16_to_float(value.bits); }

// For values that are their own flags: a NaN that neither arithmetic nor a conversion gives, in
// fp32 or as two 16-bit values.
constexpr u32 UNWRITTEN = ~0u;

// For an array whose type is known only at run time. Loading and converting are apart, so that
// nothing stalls on the load before the value is needed.
enum FloatType { FLOAT_FP32, FLOAT_BF16, FLOAT_FP16 };

DEVICE u32 load_float_bits(const void* values, int type, u32 i) {
  return type ? static_cast<const u16*>(values)[i] : static_cast<const u32*>(values)[i];
}

DEVICE float float_of_bits(u32 bits, int type) {
  return type == FLOAT_FP16 ? fp16_to_float(bits) : __uint_as_float(type ? bits << 16 : bits);
}

template <class T> DEVICE u32 pack_pair(float low, float high) {
  return same_type<T, bf16> ? pack_bf16x2(low, high) : pack_fp16x2(low, high);
}

template <class T> DEVICE T from_float(float value) {
  if constexpr (same_type<T, float>) {
    return value;
  } else {
    return {u16(pack_pair<T>(value, 0.f))};
  }
}

// The values in 16 bytes.
template <class T> constexpr int VECTOR_VALUES = 16 / sizeof(T);

template <class T> DEVICE void unpack(uint4 vector, float (&values)[VECTOR_VALUES<T>]) {
  const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (same_type<T, float>) {
      values[i] = __uint_as_float(words[i]);
    } else if constexpr (same_type<T, bf16>) {
      values[2 * i] = __uint_as_float(words[i] << 16);
      values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000u);
    } else {
      values[2 * i] = fp16_to_float(u16(words[i]));
      values[2 * i + 1] = fp16_to_float(u16(words[i] >> 16));
    }
  }
}

template <class T> DEVICE uint4 pack(const float (&values)[VECTOR_VALUES<T>]) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (same_type<T, float>) {
      words[i] = __float_as_uint(values[i]);
    } else {
      words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}
