// The kTopK largest values of each short row, largest first, as a router takes them.
//
// A block owns a row. Its first warp computes it with generated code, such as a softmax. Then each
// thread counts the values that rank before its own. Equal values go by their index.
#pragma once

#include "rows.cuh"

namespace quantkit {

template <class T> struct TopKArgs {
  void* operands[kMostOperands];
  T* values;
  i64* indices;
};

template <class Scores, class T, int kWidth, int kTopK>
__global__ void __launch_bounds__(32 * ceil_div(kWidth, 32)) top_k(const TopKArgs<T> args) {
  __shared__ __align__(16) T row[kWidth];
  __shared__ u64 keys[kWidth];
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x == 0) Scores::prefetch_constants(args.operands);
  wait_for_previous_kernel();
  if (threadIdx.x < 32) Scores::row(args.operands, blockIdx.x, row);
  __syncthreads();
  const bool is_inside = threadIdx.x < kWidth;
  const T value = row[is_inside ? threadIdx.x : 0];
  const u64 own = u64(rank_of(float(value))) << 32 | ~threadIdx.x;
  if (is_inside) keys[threadIdx.x] = own;
  __syncthreads();
  int rank = 0;
#pragma unroll 32
  for (int i = 0; i < kWidth; ++i) rank += keys[i] > own;
  if (!is_inside || rank >= kTopK) return;
  args.values[u64(blockIdx.x) * kTopK + rank] = value;
  args.indices[u64(blockIdx.x) * kTopK + rank] = threadIdx.x;
}

}  // namespace quantkit
