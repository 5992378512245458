// What the three fused matmul kernels share: y[M, N] = activation(x[M, K] * W^T + bias).
//
// They compute the transposed product, so that the weights are the tensor cores' operand A and go
// from the stored bytes to fragments in registers. A group's scale multiplies each weight, which
// then equals the dequantized one. A per-channel scale multiplies the fp32 sum instead.
#pragma once

#include "activation.cuh"
#include "weight.cuh"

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

// What turns codes into weights, in both halves of a register or for two channels side by side.
template <class T, class W> struct Scaling {
  // A scale of another type than T is split in two, so that the weight is still rounded only once.
  static constexpr bool kSplitScale = !kSame<T, typename W::Scale>;
  Pair<T> offset, scale, scale_rest;

  __device__ static Scaling of(typename W::Scale low, typename W::Scale high, u32 zeros) {
    Scaling s;
    s.offset = zero_offsets<T, W>(zeros);
    if constexpr (kSplitScale) {
      s.scale = round_pair<T>(float(low), float(high));
      s.scale_rest = round_pair<T>(float(low) - float(s.scale.x), float(high) - float(s.scale.y));
    } else {
      s.scale = s.scale_rest = Pair<T>(low, high);
    }
    return s;
  }

  // One of two channels, in both halves.
  __device__ Scaling channel(int which) const {
    const auto pick = [&](Pair<T> p) { return which ? Pair<T>(p.y, p.y) : Pair<T>(p.x, p.x); };
    return {pick(offset), pick(scale), pick(scale_rest)};
  }

  __device__ u32 weights(u32 word, int j) const {
#ifdef XRAW
    return word;
#endif
#ifdef XNOHALF
    return mask_and_flip(word >> 4 * j, 0x000f000f, kMagic<T>);
#endif
#ifdef XNOMUL
    return bit_cast<u32>(centered_pair<T, W>(word, j, offset));
#endif
    const Pair<T> q = centered_pair<T, W>(word, j, offset);
    if constexpr (!W::kGroup) return bit_cast<u32>(q);
    else if constexpr (kSplitScale) return bit_cast<u32>(__hfma2(q, scale, __hmul2(q, scale_rest)));
    else return bit_cast<u32>(__hmul2(q, scale));
  }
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
    return activate<kActivation>(W::kGroup ? sum + float(bias) : sum * float(scale) + float(bias));
  }
};

}  // namespace quantkit
