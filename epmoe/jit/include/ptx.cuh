// PTX instructions that every supported GPU has. They need no CUDA header, and so no toolkit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__

// For the assertions of structs.py. NVRTC has no offsetof, and folds this form only.
#define OFFSET_OF(type, member) ((u64)__INTADDR__(&((type*)0)->member))

constexpr u32 ALL_LANES = 0xffffffffu;

__host__ __device__ constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// Programmatic dependent launch (PDL). Before Hopper, kernels do not overlap and both do nothing.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// In nanoseconds.
DEVICE u64 globaltimer() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// System scope: for whatever another GPU or the host reads or writes.
DEVICE void st_release_sys(u64* address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE u64 ld_acquire_sys(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DEVICE void st_relaxed_sys(u64* address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE u64 ld_relaxed_sys(const u64* address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// Each 64-bit word is atomic on its own.
DEVICE ulonglong2 ld_relaxed_sys(const ulonglong2* address) {
  ulonglong2 v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v.x), "=l"(v.y)
               : "l"(address)
               : "memory");
  return v;
}

// GPU scope: for a kernel's own counters. A peer may depend on these only through a system-scope
// release that follows them.
DEVICE u32 atom_acq_rel_gpu_inc(u32* counter, u32 last) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

DEVICE void red_release_gpu_add(u32* counter, u32 amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

DEVICE u32 ld_acquire_gpu(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

DEVICE u32 ld_relaxed_gpu(const u32* counter) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Each 32-bit word is atomic on its own.
DEVICE uint4 ld_relaxed_gpu(const uint4* address) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

DEVICE void st_relaxed_gpu(u32* address, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// Not atomicAdd: the compiler aggregates that across the warp, with a shuffle that stalls until the
// result is back.
DEVICE u32 atom_relaxed_gpu_inc(u32* counter, u32 last = 0xfffffffe) {
  u32 before;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

// Volatile, so that the compiler keeps a batch of loads ahead of the stores that follow it.
DEVICE uint4 ld_global_v4(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

DEVICE void st_global_v4(uint4* address, uint4 v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// For data that this SM will not read again. The predicate is inside the asm: ptxas would move the
// loads that feed a store into a C++ branch, and so run an epilogue's stores one after another.
DEVICE void st_global_no_allocate_v4(void* address, uint4 v, bool enabled) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0;"
               "@p st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(address),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(u32(enabled))
               : "memory");
}

DEVICE void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Shared memory is addressed by its 32-bit offset.
DEVICE u32 smem_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <u32 BYTES> DEVICE u32 ld_shared(u32 address) {
  u32 v;
  if (BYTES == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  if (BYTES == 4) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

DEVICE uint4 ld_shared_v4(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Copies only if `enabled`, and writes zeros unless `in_bounds`. The predicate is inside the asm:
// after a C++ branch, ptxas puts three dummy shared loads before the copy.
DEVICE void cp_async_16(u32 target, const void* source, bool enabled, bool in_bounds) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0;"
               "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %3;}" ::"r"(target),
               "l"(source), "r"(u32(enabled)), "r"(in_bounds ? 16 : 0)
               : "memory");
}

DEVICE void cp_async_4(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(target)), "l"(source)
               : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Conversions round to nearest even. The first value lands in the low bits.
DEVICE u32 pack_bf16x2(float low, float high) {
  u32 packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

DEVICE u32 pack_fp16x2(float low, float high) {
  u32 packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Saturates. From sm_89 on.
DEVICE u16 pack_e4m3x2(float low, float high) {
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

// To two fp16 values. From sm_89 on.
DEVICE u32 unpack_e4m3x2(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

DEVICE float fp16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
