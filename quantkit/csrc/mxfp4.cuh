// The policy of quantkit/schemes/mxfp4.py. A scale is the exponent field of a float32 or bf16.
#pragma once

#include "e2m1.cuh"

namespace quantkit {

struct Mxfp4 : E2M1 {
  __device__ static float scale(u32 byte, float) {
    return __uint_as_float(byte ? byte << 23 : 1 << 22);  // 2^-127 is subnormal
  }

  template <class T> __device__ static Pair<T> scales(u32 bytes) {
    if constexpr (kSame<T, f16>)
      return round_pair<T>(__uint_as_float(bytes << 23), __uint_as_float(bytes >> 16 << 23));
    else return __hmul2(bit_cast<Pair<T>>(bytes << 7), power_of_two(kScaleGain));
  }
};

}  // namespace quantkit
