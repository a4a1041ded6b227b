// Hopper's matrix instruction. In 16 bits it takes 64 rows of weights and N rows of tokens, N from
// 16 to 256. In FP8 it takes 64 rows of tokens and 128 rows of weights.
#pragma once
#include "ptx.cuh"

// Thread t of a warpgroup holds, in sums[4j + 2h + c], weight row 16 (t / 32) + 8h + t % 32 / 4
// and token 8j + 2 (t % 4) + c. A narrower instruction uses a prefix of the same registers.
using Sums = float[128];

#define SUMS_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define SUMS_32 SUMS_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define SUMS_48 SUMS_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define SUMS_64 SUMS_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define SUMS_80 SUMS_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define SUMS_96 SUMS_80 ",%43,%44,%45,%46,%47,%48,%49,%50"
#define SUMS_112 SUMS_96 ",%51,%52,%53,%54,%55,%56,%57,%58"
#define SUMS_128 SUMS_112 ",%59,%60,%61,%62,%63,%64,%65,%66"
#define SUMS_144 SUMS_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define SUMS_160 SUMS_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define SUMS_176 SUMS_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define SUMS_192 SUMS_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
#define SUMS_208 SUMS_192 ",%99,%100,%101,%102,%103,%104,%105,%106"
#define SUMS_224 SUMS_208 ",%107,%108,%109,%110,%111,%112,%113,%114"
#define SUMS_240 SUMS_224 ",%115,%116,%117,%118,%119,%120,%121,%122"
#define SUMS_256 SUMS_240 ",%123,%124,%125,%126,%127,%128,%129,%130"

#define BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BIND_8(i) BIND_4(i), BIND_4(i + 4)
#define BOUND_16 BIND_8(0)
#define BOUND_32 BOUND_16, BIND_8(8)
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

#define WGMMA(n, add)                                                                \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." PTX_TYPE "." PTX_TYPE " {" SUMS_##n \
  "}, %0, %1, " add ", 1, 1, 0, 0; add.u64 %0, %0, 2; add.u64 %1, %1, 2;"

#define WGMMA_IF(n)                                                                       \
  if constexpr (N == n)                                                                   \
    asm volatile("{.reg .pred add; setp.ne.u32 add, %2, 0; wgmma.fence.sync.aligned;"     \
                 WGMMA(n, "add") WGMMA(n, "1") WGMMA(n, "1") WGMMA(n, "1")                \
                 "wgmma.commit_group.sync.aligned;}"                                      \
                 : "+l"(weights), "+l"(tokens), "+r"(add), BOUND_##n::"memory");

// Starts sums = weights * tokens^T over 64 values on top of the old sums if `add`.
template <int N> DEVICE void wgmma(Sums& sums, u64 weights, u64 tokens, u32 add) {
  WGMMA_IF(16) WGMMA_IF(32) WGMMA_IF(48) WGMMA_IF(64)
  WGMMA_IF(80) WGMMA_IF(96) WGMMA_IF(112) WGMMA_IF(128)
  WGMMA_IF(144) WGMMA_IF(160) WGMMA_IF(176) WGMMA_IF(192)
  WGMMA_IF(208) WGMMA_IF(224) WGMMA_IF(240) WGMMA_IF(256)
}

// Describes rows of 128 bytes in shared memory, swizzled as a tensor copy leaves them.
DEVICE u64 wgmma_operand(u32 address) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(1024 / 16) << 32;
  return SWIZZLE_128 | EIGHT_ROWS_APART | (address & 0x3ffff) / 16;
}

DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving a read of the sums above a wait.
DEVICE void pin(Sums& sums) { asm volatile("" : BOUND_256::"memory"); }

// Thread t holds, in sums[4j + 2h + c], token 16 (t / 32) + 8h + t % 32 / 4 and weight row
// 8j + 2 (t % 4) + c.
using BlockSums = float[64];

#define WGMMA_FP8(offset, tokens, add)                                                       \
  "add.u32 low, %0, " offset "; mov.b64 weights, {low, %1};"                                 \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" SUMS_128 "}, {" tokens "}, weights, " \
  add ", 1, 1;"
#define WORDS(v) "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)

// Starts sums = tokens * weights^T over 128 values. `weights` is the low word of an operand.
DEVICE void wgmma_fp8(BlockSums& sums, const uint4 (&tokens)[4], u32 weights) {
  u32 high = wgmma_operand(0) >> 32, unused = 0;  // which keeps the sums numbered as above
  asm volatile("{.reg .b32 low; .reg .b64 weights; wgmma.fence.sync.aligned;"
               WGMMA_FP8("0", "%67,%68,%69,%70", "0") WGMMA_FP8("2", "%71,%72,%73,%74", "1")
               WGMMA_FP8("4", "%75,%76,%77,%78", "1") WGMMA_FP8("6", "%79,%80,%81,%82", "1")
               "wgmma.commit_group.sync.aligned;}"
               : "+r"(weights), "+r"(high), "+r"(unused), BOUND_128
               : WORDS(tokens[0]), WORDS(tokens[1]), WORDS(tokens[2]), WORDS(tokens[3])
               : "memory");
}

DEVICE void pin(BlockSums& sums) { asm volatile("" : BOUND_128::"memory"); }
