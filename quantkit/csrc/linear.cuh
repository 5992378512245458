// What the three fused matmul kernels share: y[M, N] = activation(x[M, K] * W^T + bias).
//
// They compute the transposed product, so that the weights are the tensor cores' operand A and go
// from the stored bytes to fragments in registers. A group's scale multiplies each weight, which
// then equals the dequantized one. A per-channel or tensor scale multiplies the fp32 sum instead.
#pragma once

#include "activation.cuh"
#include "weight.cuh"

namespace quantkit {

// Where the channels are that multiply the activated ones: nowhere, in the second half, or at odd
// places. With a gate, y has N / 2 columns.
enum class Gate { none, halves, interleaved };

// Some rows of x, sorted by expert, that all go through the same one.
struct alignas(16) ExpertTile {
  int expert, first, count;
};

// With these, the weight and the bias are stacks of experts. linear_decode takes `ids`, and the
// other two kernels take `tiles`.
struct Routes {
  const i64* ids;  // for each row of y
  const ExpertTile* tiles;
  const int* tile_count;
  int experts, copies;  // a row of x serves this many rows of y
  int ids_are_old;      // they were complete before the previous kernel began
  float limit, alpha, up_offset;
  int padding[2];  // HopperArgs is a multiple of 64 bytes
};

// Rows of x start on 16 bytes, and are filled with zeros up to a multiple of 8 inputs.
template <class T, class W> struct LinearArgs {
  W weight;
  const T* x;
  const T* bias;  // may be null
  T* y;
  i64 x_stride;
  int tokens;
  Routes routes;
  const float* x_scales;  // where x is e4m3: each token's, and a tile's worth of padding
};

// What a kernel computes, whatever its tiles.
template <class Element, class WeightType, Activation kActivation, Gate kGateValue,
          bool kRoutedValue, bool kFp8Value>
struct Product {
  using T = Element;
  using W = WeightType;
  using Args = LinearArgs<T, W>;
  static constexpr Gate kGate = kGateValue;
  static constexpr bool kRouted = kRoutedValue, kFp8 = kFp8Value, kGated = kGate != Gate::none;
  static constexpr int kOutputs = kGated ? W::kN / 2 : W::kN;
  // An expert's gated rows are the next matmul's x, so they start on 16 bytes too.
  static constexpr int kYStride = kRouted && kGated ? 8 * ceil_div(kOutputs, 8) : kOutputs;

  // From a channel's fp32 sum to its value before the activation. Built early, so that its loads
  // are long done when used.
  struct Affine {
    typename W::Scale scale;
    T bias;
    float tensor_scale;

    Affine() = default;
    __device__ Affine(const Args& args, int expert, int n) {
      n = expert * W::kN + min(n, W::kN - 1);
      if constexpr (!W::kGroup) scale = args.weight.scale(n, 0);
      if constexpr (W::Format::kTensorScale) tensor_scale = args.weight.tensor_scale(n);
      bias = args.bias ? args.bias[n] : T(0.f);
    }

    __device__ float operator()(float sum) const {
      if constexpr (W::Format::kTensorScale)
        return sum * (kSumGain<T> * W::Format::factor(tensor_scale)) + float(bias);
      else return sum * (W::kGroup ? kSumGain<T> : kSumGain<T> * float(scale)) + float(bias);
    }
  };

  __device__ static float activated(float x) { return activate<kActivation>(x); }

  // The comparisons let NaN through.
  __device__ static float gated(const Args& args, float gate, float up) {
    if constexpr (!kRouted) return activated(gate) * up;
    const float limit = args.routes.limit;
    gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
    const bool has_alpha = kActivation == Activation::silu;
    return (has_alpha ? times_sigmoid(gate, args.routes.alpha * gate) : activated(gate)) *
           (up + args.routes.up_offset);
  }
};

}  // namespace quantkit
