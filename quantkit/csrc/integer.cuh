// What integer formats share: from codes to operands in as few instructions as exactness allows.
//
// bf16: a byte, read as a bf16, is byte * 2^-133, because the subnormal numbers and the first
// normal ones share one step. So a mask and one fma give (code - zero) * scale, rounded once,
// provided that zero * scale is exact. 2^133 does not fit in a bf16, so operands come out 2^-48
// times too small, which is kSumGain's reason. Scales must lie below 2^43.
//
// fp16 has too narrow a range for that. It takes a mask, a subtraction and a multiplication.
#pragma once

#include "scaling.cuh"

namespace quantkit {

// Format::masked isolates pair j of a word, whose codes then count Format::weight_of_field times.
template <class Format, int kBits> struct Integer : OnePlane<kBits> {
  using OnePlane<kBits>::kMidpoint;

  __device__ static float nearest(float x, const float& lowest, const float& highest) {
    return fminf(fmaxf(rintf(x), lowest), highest);
  }

  // The last mantissa bit of 1024 in fp16 is worth 1. A code placed there adds to it, so a mask and
  // a subtraction stand in for a conversion.
  __device__ static Pair<f16> levels(u32 word, u32 j, u32 zero) {
    constexpr u32 k1024 = 0x64006400, kMask = ((1 << kBits) - 1) * 0x00010001;
    const auto offset = bit_cast<Pair<f16>>(zero * 0x00010001 | k1024);
    return __hsub2(bit_cast<Pair<f16>>(mask_and_flip(word >> kBits * j, kMask, k1024)), offset);
  }

  template <class T, class W, class Word>
  __device__ static u32 operands(const Scaling<T, W>& s, int channel, Word word, int j) {
    if constexpr (W::kGroup && kSame<T, bf16> && !Scaling<T, W>::kSplitScale && !W::kZeros) {
      const u32 fields = Format::masked(word, j);
      return scaled(s.scale, channel, fields, Format::weight_of_field(j), kMidpoint);
    } else {
      const u32 zeros = W::kZeros ? s.zeros : kMidpoint * 0x00010001;
      return s.apply(channel, centered<T>(zeros, channel, word, j));
    }
  }

 protected:
  __device__ static u32 scaled(Pair<bf16> scale, int channel, u32 fields, int weight, int zero) {
    const auto factor = __hmul2(scale, power_of_two(133 - 48 - log2(weight)));
    const auto offset = __hmul2(scale, __hneg2(power_of_two(log2(zero) - 48)));
    return bit_cast<u32>(
        __hfma2(bit_cast<Pair<bf16>>(fields), both(factor, channel), both(offset, channel)));
  }

 private:
  // code - zero, exactly.
  template <class T, class Word>
  __device__ static Pair<T> centered(u32 zeros, int channel, Word word, int j) {
    const int weight = Format::weight_of_field(j);
    if constexpr (kSame<T, bf16>) {
      const Pair<T> offset = __hmul2(bit_cast<Pair<T>>(zeros), __hneg2(power_of_two(133 - 48)));
      const Pair<T> factor = power_of_two(133 - 48 - log2(weight));
      return __hfma2(bit_cast<Pair<T>>(Format::masked(word, j)), factor, both(offset, channel));
    } else {
      // Under this exponent the field's last bit is worth 1: a float is 1024 or 64, plus a code.
      const u32 exponents = weight == 1 ? 0x64006400 : 0x54005400;
      const Pair<T> offset = bit_cast<Pair<T>>(zeros * weight | exponents);
      return __hsub2(bit_cast<Pair<T>>(Format::masked(word, j, exponents)), both(offset, channel));
    }
  }

  __device__ static int log2(int power) { return 31 - __clz(power); }
};

}  // namespace quantkit
