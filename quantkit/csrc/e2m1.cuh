// What mxfp4 and nvfp4 share: a code is a 4-bit float, with a sign, 2 bits of exponent and 1 of
// mantissa.
//
// Move its sign to a wider float's, and its other bits to either side of the border between that
// float's exponent and mantissa. The result is the level, too small by the difference of the two
// exponents' biases: 2^-126 in bf16 and 2^-14 in fp16. That holds for the subnormal 0.5 too.
//
// Format::scales<T> turns two channels' scales, in bytes 0 and 2 of a word, into a pair of T. In
// bf16 they are kScaleGain times too large, which leaves operands as small as kSumGain expects.
#pragma once

#include "scaling.cuh"

namespace quantkit {

struct E2M1 : OnePlane<4> {
  __device__ static float nearest(float x, const float&, const float&) {
    x = fminf(fmaxf(x, -6.f), 6.f);
    return fabsf(x) < 2 ? rintf(2 * x) / 2 : fabsf(x) < 4 ? rintf(x) : 2 * rintf(x / 2);
  }

  __device__ static Pair<f16> levels(u32 word, u32 j, u32 = 0) {
    const u32 moved = select_bits(kSigns, word << (12 - 4 * j), rotate_left(word, 9 - 4 * j));
    const auto gain = bit_cast<Pair<f16>>(0x74007400);  // 2^14
    return __hmul2(bit_cast<Pair<f16>>(moved & 0x8e008e00), gain);
  }

  template <class T, class W>
  __device__ static u32 operands(const Scaling<T, W>& s, int channel, u32 word, int j) {
    if constexpr (kSame<T, f16>) {
      return s.apply(channel, levels(word, j));
    } else {
      // Two neighbouring pairs move together: the odd one to its place, the even one 4 bits below.
      const u32 two = j < 2 ? select_bits(kTwoSigns, word << 8, word << 2)
                            : select_bits(kTwoSigns, word, word >> 6);
      return s.apply(channel, bit_cast<Pair<T>>((j % 2 ? two : two << 4) & 0x81c081c0));
    }
  }

 protected:
  static constexpr int kScaleGain = 126 - 48;  // as an exponent

 private:
  static constexpr u32 kSigns = 0x80008000, kTwoSigns = kSigns | kSigns >> 4;
};

}  // namespace quantkit
