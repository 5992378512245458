// The policy of quantkit/schemes/int8.py.
#pragma once

#include "integer.cuh"

namespace quantkit {

struct Int8 : Integer<Int8, 8> {
  __device__ static constexpr int weight_of_field(int) { return 1; }

  __device__ static u32 masked(u32 word, int j, u32 exponents = 0) {
    return __byte_perm(word, exponents, j ? 0x5351 : 0x5250);
  }
};

}  // namespace quantkit
