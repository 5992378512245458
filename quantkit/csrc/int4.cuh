// The policy of quantkit/schemes/int4.py.
#pragma once

#include "integer.cuh"

namespace quantkit {

struct Int4 : Integer<Int4, 4> {
  // An upper nibble stays where it is, which saves a shift and makes it count 16 times.
  __device__ static constexpr int weight_of_field(int j) { return j % 2 ? 16 : 1; }

  __device__ static u32 masked(u32 word, int j, u32 exponents = 0) {
    return mask_and_flip(word >> j / 2 * 8, 0x000f000f * weight_of_field(j), exponents);
  }

  template <class T, class W>
  __device__ static u32 operands(const Scaling<T, W>& s, int channel, u32 word, int j) {
    if constexpr (W::kGroup && kSame<T, bf16> && !Scaling<T, W>::kSplitScale && W::kZeros) {
      // Widened to bytes, four codes at a time move their zero point to 16, an exact multiplier.
      const u32 lift = __byte_perm(0x00100010 - s.zeros, 0, channel ? 0x2222 : 0x0000);
      const u32 bytes = (word >> 4 * (j % 2) & 0x0f0f0f0f) + lift;
      return scaled(s.scale, channel, __byte_perm(bytes, 0, j / 2 ? 0x4341 : 0x4240), 1, 16);
    } else {
      return Integer::operands(s, channel, word, j);
    }
  }

  // code - zero for a word's four lower or upper nibbles, as sign and magnitude.
  template <bool kZeros>
  __device__ static u32 fp8_operands(u32 word, bool upper, u32 both_zeros, int channel) {
    const u32 codes = word >> 4 * upper & 0x0f0f0f0f;
    if constexpr (kZeros) {
      const u32 zeros = __byte_perm(both_zeros, 0, channel ? 0x2222 : 0x0000);
      return __vabsdiffu4(codes, zeros) | ~(codes + (0x80808080 - zeros)) & 0x80808080;
    } else {  // a code's top bit says whether it reaches the midpoint
      return __vabsdiffu4(codes, 0x08080808) | ~(upper ? word : word << 4) & 0x80808080;
    }
  }
};

}  // namespace quantkit
