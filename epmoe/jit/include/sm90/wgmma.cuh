// wgmma, and the warpgroup instructions around it.
#pragma once
#include "values.cuh"

// Of a 16-bit m64nNk16 whose A operand is weights and whose B operand is N tokens. Thread t of the
// warpgroup holds, in acc[4j + 2h + c], weight row 16 (t / 32) + 8h + t % 32 / 4 and token
// 8j + 2 (t % 4) + c. A smaller N uses a prefix of the same registers.
using Accumulator = float[128];

#define ACC_8 "%3,%4,%5,%6"
#define ACC_16 ACC_8 ",%7,%8,%9,%10"
#define ACC_24 ACC_16 ",%11,%12,%13,%14"
#define ACC_32 ACC_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define ACC_40 ACC_32 ",%19,%20,%21,%22"
#define ACC_48 ACC_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define ACC_64 ACC_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define ACC_80 ACC_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define ACC_96 ACC_80 ",%43,%44,%45,%46,%47,%48,%49,%50"
#define ACC_112 ACC_96 ",%51,%52,%53,%54,%55,%56,%57,%58"
#define ACC_128 ACC_112 ",%59,%60,%61,%62,%63,%64,%65,%66"
#define ACC_144 ACC_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define ACC_160 ACC_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define ACC_176 ACC_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define ACC_192 ACC_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
#define ACC_208 ACC_192 ",%99,%100,%101,%102,%103,%104,%105,%106"
#define ACC_224 ACC_208 ",%107,%108,%109,%110,%111,%112,%113,%114"
#define ACC_240 ACC_224 ",%115,%116,%117,%118,%119,%120,%121,%122"
#define ACC_256 ACC_240 ",%123,%124,%125,%126,%127,%128,%129,%130"

#define BIND_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define BIND_8(i) BIND_4(i), BIND_4(i + 4)
#define BOUND_8 BIND_4(0)
#define BOUND_16 BIND_8(0)
#define BOUND_24 BOUND_16, BIND_4(8)
#define BOUND_32 BOUND_16, BIND_8(8)
#define BOUND_40 BOUND_32, BIND_4(16)
#define BOUND_48 BOUND_32, BIND_8(16)
#define BOUND_64 BOUND_48, BIND_8(24)
#define BOUND_80 BOUND_64, BIND_8(32)
#define BOUND_96 BOUND_80, BIND_8(40)
#define BOUND_112 BOUND_96, BIND_8(48)
#define BOUND_128 BOUND_112, BIND_8(56)
#define BOUND_144 BOUND_128, BIND_8(64)
#define BOUND_160 BOUND_144, BIND_8(72)
#define BOUND_176 BOUND_160, BIND_8(80)
#define BOUND_192 BOUND_176, BIND_8(88)
#define BOUND_208 BOUND_192, BIND_8(96)
#define BOUND_224 BOUND_208, BIND_8(104)
#define BOUND_240 BOUND_224, BIND_8(112)
#define BOUND_256 BOUND_240, BIND_8(120)

// One instruction, then both descriptors move on by 32 bytes along K.
#define WGMMA(n, type, scale_d)                                                              \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" ACC_##n "}, %0, %1, " \
  scale_d ", 1, 1, 0, 0; add.u64 %0, %0, 2; add.u64 %1, %1, 2;"

#define WGMMA_K64(n, type)                                                                       \
  asm volatile("{.reg .pred add; setp.ne.u32 add, %2, 0; wgmma.fence.sync.aligned;"              \
               WGMMA(n, type, "add") WGMMA(n, type, "1") WGMMA(n, type, "1") WGMMA(n, type, "1") \
               "wgmma.commit_group.sync.aligned;}"                                               \
               : "+l"(weights), "+l"(tokens), "+r"(accumulate), BOUND_##n::"memory");

#define WGMMA_IF(n)                                              \
  if constexpr (N == n && same_type<T, bf16>) WGMMA_K64(n, "bf16") \
  if constexpr (N == n && same_type<T, fp16>) WGMMA_K64(n, "f16")

// Issues and commits acc = weights * tokens^T over K = 64, added to acc if `accumulate`. Both
// operands are descriptors.
template <class T, int N, int SIZE>
DEVICE void wgmma_16bit(float (&acc)[SIZE], u64 weights, u64 tokens, u32 accumulate) {
  WGMMA_IF(16) WGMMA_IF(32) WGMMA_IF(48) WGMMA_IF(64)
  WGMMA_IF(80) WGMMA_IF(96) WGMMA_IF(112) WGMMA_IF(128)
  WGMMA_IF(144) WGMMA_IF(160) WGMMA_IF(176) WGMMA_IF(192)
  WGMMA_IF(208) WGMMA_IF(224) WGMMA_IF(240) WGMMA_IF(256)
}

// A thread's part of an A operand in registers, for K = 16. fragment[2j + h] is the pair of values
// at row 16 (t / 32) + 8h + t % 32 / 4 and column 8j + 2 (t % 4).
using Fragment = u32[4];

// The fragment's operands follow the accumulator's, so their numbers depend on n.
#define WGMMA_RS(n, type, a0, a1, a2, a3)                                                     \
  asm volatile("{.reg .pred add; setp.ne.u32 add, %2, 0;"                                     \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" ACC_##n   \
               "}, {%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %1, add, 1, 1, 0;}"                 \
               : "+r"(unused), "+l"(tokens), "+r"(accumulate), BOUND_##n                      \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]) : "memory");

#define WGMMA_RS_IF(n, ...)                                                    \
  if constexpr (N == n && same_type<T, bf16>) WGMMA_RS(n, "bf16", __VA_ARGS__) \
  if constexpr (N == n && same_type<T, fp16>) WGMMA_RS(n, "f16", __VA_ARGS__)

// Issues one instruction, over K = 16. The caller fences before it and commits after it.
template <class T, int N>
DEVICE void wgmma_16bit(Accumulator& acc, const Fragment& weights, u64 tokens, u32 accumulate) {
  u32 unused = 0;
  WGMMA_RS_IF(8, 7, 8, 9, 10) WGMMA_RS_IF(24, 15, 16, 17, 18) WGMMA_RS_IF(40, 23, 24, 25, 26)
  WGMMA_RS_IF(16, 11, 12, 13, 14) WGMMA_RS_IF(32, 19, 20, 21, 22)
  WGMMA_RS_IF(48, 27, 28, 29, 30) WGMMA_RS_IF(64, 35, 36, 37, 38)
  WGMMA_RS_IF(80, 43, 44, 45, 46) WGMMA_RS_IF(96, 51, 52, 53, 54)
  WGMMA_RS_IF(112, 59, 60, 61, 62) WGMMA_RS_IF(128, 67, 68, 69, 70)
  WGMMA_RS_IF(144, 75, 76, 77, 78) WGMMA_RS_IF(160, 83, 84, 85, 86)
  WGMMA_RS_IF(176, 91, 92, 93, 94) WGMMA_RS_IF(192, 99, 100, 101, 102)
  WGMMA_RS_IF(208, 107, 108, 109, 110) WGMMA_RS_IF(224, 115, 116, 117, 118)
  WGMMA_RS_IF(240, 123, 124, 125, 126) WGMMA_RS_IF(256, 131, 132, 133, 134)
}

// Emits nothing. It keeps the compiler from computing the fragment after a wgmma_fence.
DEVICE void fence_fragment(Fragment& a) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Of a K-major operand in shared memory: rows of 128 bytes, with the 128-byte swizzle.
DEVICE u64 wgmma_descriptor(u32 address, u32 stride_of_8_rows = 1024) {
  constexpr u64 SWIZZLE_128B = 1ull << 62;
  return SWIZZLE_128B | u64(stride_of_8_rows / 16) << 32 | (address & 0x3ffff) / 16;
}

// Of a B operand whose first row is a plain array. With no swizzle and both strides at 16 bytes,
// the other 15 rows are that array too, shifted, and read up to 128 bytes past its end.
DEVICE u64 wgmma_vector_descriptor(u32 address) {
  return 1ull << 32 | 1u << 16 | (address & 0x3ffff) / 16;
}

DEVICE void wgmma_wait_all() { wgmma_wait<0>(); }

// Emits nothing. It keeps the compiler from moving a use of the accumulator above a wait.
DEVICE void fence_accumulator(Accumulator& acc) { asm volatile("" : BOUND_256::"memory"); }

// Of an FP8 m64n128k32 whose A operand is tokens and whose B operand is weights. Thread t holds, in
// acc[4j + 2h + c], token 16 (t / 32) + 8h + t % 32 / 4 and weight row 8j + 2 (t % 4) + c.
using AccumulatorN128 = float[64];

#define WGMMA_FP8(offset, scale_d)                                                         \
  "add.u32 a_low, %0, " offset "; add.u32 b_low, %1, " offset ";"                          \
  "mov.b64 a, {a_low, %2}; mov.b64 b, {b_low, %2};"                                        \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" ACC_128 "}, a, b, " scale_d ", 1, 1;"

// Issues and commits acc = tokens * weights^T over K = 128. Both are the low words of descriptors.
DEVICE void wgmma_fp8(AccumulatorN128& acc, u32 tokens, u32 weights) {
  u32 high = wgmma_descriptor(0) >> 32;
  asm volatile("{.reg .b32 a_low, b_low; .reg .b64 a, b; wgmma.fence.sync.aligned;"
               WGMMA_FP8("0", "0") WGMMA_FP8("2", "1") WGMMA_FP8("4", "1") WGMMA_FP8("6", "1")
               "wgmma.commit_group.sync.aligned;}"
               : "+r"(tokens), "+r"(weights), "+r"(high), BOUND_128::"memory");
}

DEVICE void fence_accumulator(AccumulatorN128& acc) { asm volatile("" : BOUND_128::"memory"); }

// Of an m64n16 whose A operand is weights, laid out as the start of an `Accumulator`.
using AccumulatorN16 = float[8];

#define WGMMA_FP8_N16(scale_d)                                                    \
  "wgmma.mma_async.sync.aligned.m64n16k32.f32.e4m3.e4m3 {" ACC_16 "}, %0, %1, " \
  scale_d ", 1, 1; add.u64 %0, %0, 2; add.u64 %1, %1, 2;"

// Issues and commits acc = weights * tokens^T over K = 128. Both operands are descriptors.
DEVICE void wgmma_fp8(AccumulatorN16& acc, u64 weights, u64 tokens) {
  u32 unused = 0;
  asm volatile("wgmma.fence.sync.aligned;"
               WGMMA_FP8_N16("0") WGMMA_FP8_N16("1") WGMMA_FP8_N16("1") WGMMA_FP8_N16("1")
               "wgmma.commit_group.sync.aligned;"
               : "+l"(weights), "+l"(tokens), "+r"(unused), BOUND_16::"memory");
}

DEVICE void fence_accumulator(AccumulatorN16& acc) { asm volatile("" : BOUND_16::"memory"); }

// Loads four 8 x 8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void ldmatrix(u32 (&matrices)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

// Stores four 8 x 8 matrices, likewise.
DEVICE void stmatrix(u32 address, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

DEVICE void stmatrix_trans(u32 address, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// Warpgroup g uses named barrier g + 1, since 0 is __syncthreads'.
DEVICE void warpgroup_sync(u32 warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

template <u32 BARRIER, u32 THREADS> DEVICE void named_barrier_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(THREADS) : "memory");
}

// Of the CTA's first WARPGROUPS, on the barrier after theirs.
template <u32 WARPGROUPS> DEVICE void first_warpgroups_sync() {
  named_barrier_sync<WARPGROUPS + 1, 128 * WARPGROUPS>();
}

DEVICE bool warpgroup_sync_or(u32 warpgroup, bool value) {
  u32 any;
  asm volatile("{.reg .pred p, q; setp.ne.u32 p, %2, 0; bar.red.or.pred q, %1, 128, p;"
               "selp.u32 %0, 1, 0, q;}"
               : "=r"(any)
               : "r"(warpgroup + 1), "r"(u32(value))
               : "memory");
  return any;
}

template <u32 REGISTERS> DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <u32 REGISTERS> DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
