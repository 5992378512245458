// PTX instructions for sm_80 and up, each behind a name.
#pragma once

#include "common.cuh"

namespace quantkit {

// From sm_90 on, a kernel starts while the one before it still runs (programmatic dependent
// launch). It may touch global memory only after this call, except to prefetch: L2 is coherent,
// so a prefetch can never yield stale data. No pointer is __restrict__ and no load is `.nc`,
// because the compiler may move such loads above the wait.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// One thread speaks for its whole block.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Asks L2 for the whole 16-byte units within a range. Before sm_90 kernels do not overlap, so
// there is no idle time to spend on it.
__device__ inline void prefetch(const void* start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  const u64 first = (u64(start) + 15) & ~15ull, end = (u64(start) + bytes) & ~15ull;
  if (first < end)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(u32(end - first)));
#endif
}

// For bytes that are read once: they should not push the activations out of L1.
template <int kWords> __device__ Vec<u32, kWords> load_once(const u8* source) {
  Vec<u32, kWords> v;
  if constexpr (kWords == 4)
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "l"(source));
  else if constexpr (kWords == 2)
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(v[0]), "=r"(v[1])
                 : "l"(source));
  else asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(v[0]) : "l"(source));
  return v;
}

// A predicated store. An `if` becomes a branch, which is slow where a hundred follow each other.
__device__ inline void store_if(bool condition, void* target, u32 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(target),
               "r"(value), "r"(u32(condition)));
}

__device__ inline void store_if(bool condition, void* target, u16 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }" ::"l"(target),
               "h"(value), "r"(u32(condition)));
}

// Counts this block among `blocks`, and tells the last one, which then sees what the others wrote
// before they arrived. The count returns to zero.
__device__ inline bool arrive_last(u32* count, u32 blocks) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(count), "r"(blocks - 1)
               : "memory");
  return before == blocks - 1;
}

// (word & mask) ^ flip, in one instruction.
__device__ inline u32 mask_and_flip(u32 word, u32 mask, u32 flip) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, (0xf0 & 0xcc) ^ 0xaa;"
      : "=r"(result)
      : "r"(word), "r"(mask), "r"(flip));
  return result;
}

// The bits of `chosen` where the mask has a one, and those of `other` elsewhere.
__device__ inline u32 select_bits(u32 mask, u32 chosen, u32 other) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, (0xf0 & 0xcc) | (0xaa & ~0xcc);"
      : "=r"(result)
      : "r"(chosen), "r"(mask), "r"(other));
  return result;
}

// By `bits` modulo 32.
__device__ inline u32 rotate_left(u32 word, u32 bits) { return __funnelshift_l(word, word, bits); }

// Byte i is the table's byte that nibble i of `places` names. A place from 8 on spreads the top bit
// of the byte 8 before it, so it gives zero in a table of bytes below 128.
__device__ inline u32 look_up(u64 table, u32 places) {
  // Half of the table must be in a register, and ptxas would copy a constant there for every use.
  // It cannot know that threadIdx.z is zero.
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(result)
      : "r"(u32(table) + threadIdx.z), "r"(u32(table >> 32)), "r"(places));
  return result;
}

__device__ inline u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Waits until kThreads threads have reached this barrier. Barrier 0 is that of __syncthreads.
template <int kThreads> __device__ void sync_threads(u32 barrier = 1) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Starts a 16-byte copy to shared memory, of zeros unless `valid`. L2 fetches the next line too.
__device__ inline void copy_async(u32 target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target),
               "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending> __device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

template <int kWords> __device__ Vec<u32, kWords> load_shared(u32 address) {
  Vec<u32, kWords> v;
  if constexpr (kWords == 2)
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(v[0]), "=r"(v[1])
                 : "r"(address)
                 : "memory");
  else asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v[0]) : "r"(address) : "memory");
  return v;
}

// Lanes 8i to 8i + 7 name the 16-byte rows of matrix i. Lane 4g + t gets word t of each row g.
__device__ inline Vec<u32, 4> load_matrices(u32 row_address) {
  Vec<u32, 4> v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(row_address)
               : "memory");
  return v;
}

// sum[16 x 8] += a[16 x 16] * b[16 x 8]. Lane 4g + t holds rows g (sum 0, 1) and g + 8 (sum 2, 3)
// of columns 2t and 2t + 1.
template <class T> __device__ void mma(float* sum, const Vec<u32, 4>& a, u32 b0, u32 b1) {
  if constexpr (kSame<T, f16>)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace quantkit
