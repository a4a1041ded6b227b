// Hopper's matrix instruction for 64 rows of weights and N rows of tokens, N from 16 to 256.
#pragma once
#include "ptx.cuh"

// Thread t of a warpgroup holds, in sums[4j + 2h + c], weight row 16 (t / 32) + 8h + t % 32 / 4
// and token 8j + 2 (t % 4) + c. A narrower instruction uses a prefix of the same registers.
using Sums = float[128];

#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SUMS_32 SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_48 SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SUMS_64 SUMS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_80 SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SUMS_96 SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_112 SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SUMS_128 SUMS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_144 SUMS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SUMS_160 SUMS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SUMS_176 SUMS_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SUMS_192 SUMS_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_208 SUMS_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define SUMS_224 SUMS_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define SUMS_240 SUMS_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define SUMS_256 SUMS_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_64(i) BIND_16(i), BIND_16(i + 16), BIND_16(i + 32), BIND_16(i + 48)

#define WGMMA_IF(n)                                                                         \
  if constexpr (N == n)                                                                     \
    asm volatile("{.reg .pred add; setp.ne.u32 add, %130, 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." PTX_TYPE "." PTX_TYPE    \
                 " {" SUMS_##n "}, %128, %129, add, 1, 1, 0, 0;}"                           \
                 : BIND_64(0), BIND_64(64)                                                  \
                 : "l"(weights), "l"(tokens), "r"(u32(add)));

// Starts sums = weights * tokens^T over 16 values, on top of the old sums if `add`.
template <int N> DEVICE void wgmma(Sums& sums, u64 weights, u64 tokens, bool add) {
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

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once no more than PENDING committed groups are running.
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a read of the sums above a wait.
DEVICE void pin(Sums& sums) { asm volatile("" : BIND_64(0), BIND_64(64)::"memory"); }
