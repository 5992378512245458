// Hopper's warpgroup matrix instructions (sm_90a), with operand A in registers.
#pragma once

#include "common.cuh"

namespace quantkit {

// Orders this warp's register writes before the wgmma instructions that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending> __device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving work on a register across a fence or a wait.
__device__ inline void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Operand B in shared memory: rows of 128 bytes, swizzled, with 1024 bytes from 8 rows to the next.
// Addresses and strides are in units of 16 bytes.
__device__ inline u64 operand_descriptor(u32 address) {
  constexpr u64 kSwizzle128 = 1ull << 62, kStride = u64(1024 / 16) << 32;
  return kSwizzle128 | kStride | (address & 0x3ffff) / 16;
}

// Inline PTX must spell out each register, and only a macro can build such a list.
#define QK_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define QK_NAMES_16 QK_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define QK_NAMES_24 QK_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define QK_NAMES_32 QK_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define QK_NAMES_40 QK_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define QK_NAMES_48 QK_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define QK_NAMES_56 QK_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define QK_NAMES_64 QK_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define QK_NAMES_72 QK_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define QK_NAMES_80 QK_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define QK_NAMES_88 QK_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define QK_NAMES_96 QK_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define QK_NAMES_104 QK_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define QK_NAMES_112 QK_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define QK_NAMES_120 QK_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define QK_NAMES_128 QK_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define QK_SUMS_4(c, d) c((d)[0]), c((d)[1]), c((d)[2]), c((d)[3])
#define QK_SUMS_8(c, d) QK_SUMS_4(c, d), QK_SUMS_4(c, d + 4)
#define QK_SUMS_16(c, d) QK_SUMS_8(c, d), QK_SUMS_8(c, d + 8)
#define QK_SUMS_24(c, d) QK_SUMS_16(c, d), QK_SUMS_8(c, d + 16)
#define QK_SUMS_32(c, d) QK_SUMS_24(c, d), QK_SUMS_8(c, d + 24)
#define QK_SUMS_40(c, d) QK_SUMS_32(c, d), QK_SUMS_8(c, d + 32)
#define QK_SUMS_48(c, d) QK_SUMS_40(c, d), QK_SUMS_8(c, d + 40)
#define QK_SUMS_56(c, d) QK_SUMS_48(c, d), QK_SUMS_8(c, d + 48)
#define QK_SUMS_64(c, d) QK_SUMS_56(c, d), QK_SUMS_8(c, d + 56)
#define QK_SUMS_72(c, d) QK_SUMS_64(c, d), QK_SUMS_8(c, d + 64)
#define QK_SUMS_88(c, d) QK_SUMS_72(c, d), QK_SUMS_16(c, d + 72)
#define QK_SUMS_128(c, d) QK_SUMS_88(c, d), QK_SUMS_40(c, d + 88)
#define QK_WGMMA_OF(form, constraint, columns, count, operands)                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns form " {" QK_NAMES_##count "}, "    \
               operands ";"                                                                     \
               : QK_SUMS_##count(constraint, sums)                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define QK_WGMMA(columns, count, operands)                                                      \
  if constexpr (kColumns == columns && kSame<T, f16>)                                           \
    QK_WGMMA_OF("k16.f32.f16.f16", "+f", columns, count, operands ", 1, 1, 1, 0");              \
  else if constexpr (kColumns == columns)                                                       \
    QK_WGMMA_OF("k16.f32.bf16.bf16", "+f", columns, count, operands ", 1, 1, 1, 0")
#define QK_WGMMA_FP8(columns, count, operands)                                                  \
  if constexpr (kColumns == columns && kAdds)                                                   \
    QK_WGMMA_OF("k32.f16.e4m3.e4m3", "+r", columns, count, operands ", 1, 1, 1");               \
  else if constexpr (kColumns == columns)                                                       \
    QK_WGMMA_OF("k32.f16.e4m3.e4m3", "+r", columns, count, operands ", 0, 1, 1")

// sums[64 x kColumns] += a[64 x 16] * b[16 x kColumns]. Warp w of the four has rows 16w to
// 16w + 15, laid out as for `mma`, with four sums for each 8 columns.
template <class T, int kColumns> __device__ void wgmma(float* sums, const Vec<u32, 4>& a, u64 b) {
  QK_WGMMA(16, 8, "{%8, %9, %10, %11}, %12");
  else QK_WGMMA(32, 16, "{%16, %17, %18, %19}, %20");
  else QK_WGMMA(48, 24, "{%24, %25, %26, %27}, %28");
  else QK_WGMMA(64, 32, "{%32, %33, %34, %35}, %36");
  else QK_WGMMA(80, 40, "{%40, %41, %42, %43}, %44");
  else QK_WGMMA(96, 48, "{%48, %49, %50, %51}, %52");
  else QK_WGMMA(112, 56, "{%56, %57, %58, %59}, %60");
  else QK_WGMMA(128, 64, "{%64, %65, %66, %67}, %68");
  else QK_WGMMA(144, 72, "{%72, %73, %74, %75}, %76");
  else QK_WGMMA(176, 88, "{%88, %89, %90, %91}, %92");
  else QK_WGMMA(256, 128, "{%128, %129, %130, %131}, %132");
  else static_assert(kColumns < 0, "no instruction is listed for this width");
}

// Likewise for 32 inputs in e4m3, and sums that are pairs of f16. Without kAdds it overwrites them.
template <int kColumns, bool kAdds>
__device__ void wgmma_fp8(u32* sums, const Vec<u32, 4>& a, u64 b) {
  QK_WGMMA_FP8(128, 32, "{%32, %33, %34, %35}, %36");
  else QK_WGMMA_FP8(256, 64, "{%64, %65, %66, %67}, %68");
  else static_assert(kColumns < 0, "no instruction is listed for this width");
}

}  // namespace quantkit
