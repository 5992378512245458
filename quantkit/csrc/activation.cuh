// Activations in fp32.
#pragma once

#include "common.cuh"

namespace quantkit {

enum class Activation { none, relu, gelu, gelu_tanh, silu };

// x * sigmoid(z). The fast division gives 0 where the exponential overflows, as it should.
__device__ inline float times_sigmoid(float x, float z) { return __fdividef(x, 1.f + __expf(-z)); }

template <Activation kActivation> __device__ float activate(float x) {
  if constexpr (kActivation == Activation::relu) {
    return x < 0.f ? 0.f : x;  // not fmaxf, which would hide a NaN
  } else if constexpr (kActivation == Activation::gelu) {
    return 0.5f * x * (1.f + erff(x * 0.70710678f));
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 = sigmoid(2u), which keeps the negative tail. 2 sqrt(2 / pi) = 1.5957691.
    return times_sigmoid(x, x * (1.5957691f + 1.5957691f * 0.044715f * x * x));
  } else if constexpr (kActivation == Activation::silu) {
    return times_sigmoid(x, x);
  } else {
    return x;
  }
}

}  // namespace quantkit
