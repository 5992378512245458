// What the three fused matmul kernels share: y[M, N] = activation(x[M, K] * W^T + bias).
//
// They compute the transposed product, so that the weights are the tensor cores' operand A and go
// from the stored bytes to fragments in registers. A group's scale multiplies each weight, which
// then equals the dequantized one. A per-channel scale multiplies the fp32 sum instead.
#pragma once

#include "activation.cuh"
#include "scaling.cuh"

namespace quantkit {

// Rows of x start on 16 bytes, and are filled with zeros up to a multiple of 8 inputs.
template <class T, class W> struct LinearArgs {
  W weight;
  const T* x;
  const T* bias;  // may be null
  T* y;
  i64 x_stride;
  int tokens;
};

// From a channel's fp32 sum to its output. Built early, so that its loads are long done when used.
template <class T, class W, Activation kActivation> struct Epilogue {
  typename W::Scale scale;
  T bias;

  Epilogue() = default;
  __device__ Epilogue(const LinearArgs<T, W>& args, int n) {
    n = min(n, W::kN - 1);
    if constexpr (!W::kGroup) scale = args.weight.scale(n, 0);
    bias = args.bias ? args.bias[n] : T(0.f);
  }

  __device__ float operator()(float sum) const {
    return activate<kActivation>(sum * (W::kGroup ? kSumGain<T> : kSumGain<T> * float(scale)) +
                                 float(bias));
  }
};

}  // namespace quantkit
