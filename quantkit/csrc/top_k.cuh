// The kTopK largest values of each short row, largest first, as a router takes them.
//
// A block owns a row, and each thread counts the values that rank before its own. Equal values go
// by their index.
#pragma once

#include "ptx.cuh"

namespace quantkit {

template <class T> struct TopKArgs {
  const T* x;
  T* values;
  i64* indices;
};

template <class T, int kWidth, int kTopK>
__global__ void __launch_bounds__(kWidth) top_k(const TopKArgs<T> args) {
  __shared__ u64 keys[kWidth];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const T value = args.x[u64(blockIdx.x) * kWidth + threadIdx.x];
  const u64 own = keys[threadIdx.x] = u64(rank_of(float(value))) << 32 | ~threadIdx.x;
  __syncthreads();
  int rank = 0;
#pragma unroll 32
  for (int i = 0; i < kWidth; ++i) rank += keys[i] > own;
  if (rank >= kTopK) return;
  args.values[u64(blockIdx.x) * kTopK + rank] = value;
  args.indices[u64(blockIdx.x) * kTopK + rank] = threadIdx.x;
}

}  // namespace quantkit
