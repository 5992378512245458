// Packed weight -> dense [N, K].
//
// A thread writes 16 bytes of each channel of one line, so a warp reads whole lines and writes
// 512 consecutive bytes of each row. The grid is one-dimensional and rounded up.
#pragma once

#include "weight.cuh"

namespace quantkit {

template <class T, class W> struct DequantizeArgs {
  W weight;
  T* out;
};

template <class T, class W>
__global__ void __launch_bounds__(256) dequantize(const DequantizeArgs<T, W> args) {
  constexpr int kCount = 16 / sizeof(T), kRowThreads = ceil_div(W::kK, kCount);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int first = thread / kRowThreads * W::kLineChannels, k = thread % kRowThreads * kCount;
  if (first >= W::kN) return;

  Vec<T, kCount> rows[W::kLineChannels];
#pragma unroll
  for (int i = 0; i < W::kLineChannels; ++i)
    rows[i] = convert<T>(load_weights<kCount>(args.weight, min(first + i, W::kN - 1), k));
#pragma unroll
  for (int i = 0; i < W::kLineChannels; ++i) {
    if (first + i >= W::kN) break;
    T* target = args.out + i64(first + i) * W::kK + k;
    if constexpr (W::kK % kCount == 0) {
      store(target, rows[i]);
    } else {
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        if (k + j < W::kK) target[j] = rows[i][j];
    }
  }
}

}  // namespace quantkit
