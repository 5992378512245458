// The policy of quantkit/schemes/nl4.py. Its levels fit in a byte, so a table turns codes into
// int8's, which then go that format's way.
#pragma once

#include "int8.cuh"

namespace quantkit {

struct Nl4 : OnePlane<4> {
  __device__ static float nearest(float x, const float&, const float&) {
    float found = level(0);
#pragma unroll
    for (int code = 1; code < 16; ++code)
      if (2 * x >= level(code - 1) + level(code)) found = level(code);
    return found;
  }

  __device__ static Pair<f16> levels(u32 word, u32 j, u32) {
    return Int8::levels(as_int8(word, j / 2), j % 2, Int8::kMidpoint);
  }

  template <class T, class W>
  __device__ static u32 operands(const Scaling<T, W>& s, int channel, u32 word, int j) {
    return Int8::operands(s, channel, as_int8(word, j / 2), j % 2);
  }

 private:
  // The sizes of the levels of codes 0 to 7, and of 8 to 15, from the lowest byte up.
  static constexpr u64 kNegative = 0x0a1623314153687f, kPositive = 0x7159453526190d01;

  __device__ static constexpr int level(int code) {
    return code < 8 ? -int(kNegative >> 8 * code & 255) : int(kPositive >> 8 * (code - 8) & 255);
  }

  // Pairs 2 * half and 2 * half + 1, as a word of int8. A table gives 0 for the other's codes.
  __device__ static u32 as_int8(u32 word, u32 half) {
    const u32 codes = __byte_perm(word, 0, half ? 0x31 : 0x20);
    // The lookups keep the integer unit busy. ptxas cannot know that threadIdx.z is zero, so these
    // sums become multiply-adds, which go to another unit.
    const u32 lowered = look_up(kNegative, codes) * (threadIdx.z - 1) + 0x80808080;
    return look_up(kPositive, codes ^ 0x8888) * (threadIdx.z + 1) + lowered;
  }
};

}  // namespace quantkit
