// The policy of quantkit/schemes/nvfp4.py. A scale's byte becomes a wider float as a code does, and
// is then 2^-120 times too small in bf16 and 2^-8 in fp16. Times a level, it is exact in both.
#pragma once

#include "e2m1.cuh"

namespace quantkit {

struct Nvfp4 : E2M1 {
  static constexpr bool kTensorScale = true;

  __device__ static float scale(u32 byte, float whole) {
    const float own = float(scales<f16>(byte).x);
    return whole < 0 ? __fdiv_rn(own, -whole) : __fmul_rn(own, whole);
  }

  // What the matmul multiplies a channel's sum by.
  __device__ static float factor(float whole) { return whole < 0 ? __fdividef(-1, whole) : whole; }

  template <class T> __device__ static Pair<T> scales(u32 bytes) {
    if constexpr (kSame<T, f16>) {
      return __hmul2(bit_cast<Pair<T>>(bytes << 7), bit_cast<Pair<T>>(0x5c005c00));  // 2^8
    } else {
      const Pair<T> exact = __hmul2(bit_cast<Pair<T>>(bytes << 4), power_of_two(120));
      return __hmul2(exact, power_of_two(kScaleGain));
    }
  }
};

}  // namespace quantkit
