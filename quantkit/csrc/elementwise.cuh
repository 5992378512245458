// y = activation(x + bias) * up over rows of kWidth, where the bias and `up` are each optional.
//
// A thread takes two vectors of kCount, a block apart, so that both loads are in flight at once.
#pragma once

#include "activation.cuh"
#include "ptx.cuh"

namespace quantkit {

template <class T> struct ElementwiseArgs {
  const T *x, *bias, *up;
  T* y;
  i64 x_stride, up_stride, rows;
};

template <class T, Activation kActivation, i64 kWidth, int kCount, bool kBias, bool kUp>
__global__ void __launch_bounds__(256) elementwise(const ElementwiseArgs<T> args) {
  constexpr u64 kRowVectors = kWidth / kCount;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 first = blockIdx.x * 512ull + threadIdx.x, end = args.rows * kRowVectors;

  Vec<T, kCount> x[2], bias[2], up[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u64 vector = min(first + 256 * i, end - 1);
    const u64 row = vector / kRowVectors, column = vector % kRowVectors * kCount;
    x[i] = load<kCount>(args.x + row * args.x_stride + column);
    if constexpr (kBias) bias[i] = load<kCount>(args.bias + column);
    if constexpr (kUp) up[i] = load<kCount>(args.up + row * args.up_stride + column);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Vec<f32, kCount> y;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      y[j] = activate<kActivation>(kBias ? float(x[i][j]) + float(bias[i][j]) : float(x[i][j]));
      if constexpr (kUp) y[j] *= float(up[i][j]);
    }
    if (first + 256 * i < end) store(args.y + (first + 256 * i) * kCount, convert<T>(y));
  }
}

}  // namespace quantkit
