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

template <class T> DEVICE u32 pack_pair(float low, float high) {
  return same_type<T, bf16> ? pack_bf16x2(low, high) : pack_fp16x2(low, high);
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
