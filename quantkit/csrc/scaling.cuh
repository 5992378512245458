// From packed codes to tensor-core operands, in as few instructions as exactness allows.
//
// Each result is the dequantized weight in T, or code - zero where a channel has one scale.
//
// bf16: a byte, read as a bf16, is byte * 2^-133, because the subnormal numbers and the first
// normal ones share one step. So a mask and one fma give (code - zero) * scale, rounded once,
// provided that zero * scale is exact. 2^133 does not fit in a bf16, so operands come out 2^-48
// times too small and the epilogue makes up for it. Scales must lie below 2^43.
//
// fp16 has too narrow a range for that. It takes a mask, a subtraction and a multiplication.
#pragma once

#include "weight.cuh"

namespace quantkit {

template <class T> constexpr float kSumGain = kSame<T, bf16> ? 0x1p48f : 1.f;

// One group of two channels, in the low and high halves of each field.
template <class T, class W> struct Scaling {
  // A scale of another type than T is split in two, so that the weight is still rounded only once.
  static constexpr bool kSplitScale = !kSame<T, typename W::Scale>;
  Pair<T> scale, scale_rest;
  u32 zeros;

  __device__ static Scaling of(typename W::Scale low, typename W::Scale high, u32 zeros) {
    if constexpr (kSplitScale) {
      const Pair<T> scale = round_pair<T>(float(low), float(high));
      return {scale, round_pair<T>(float(low) - float(scale.x), float(high) - float(scale.y)),
              zeros};
    } else {
      return {Pair<T>(low, high), Pair<T>(low, high), zeros};
    }
  }

  __device__ float factor(int channel) const {
    const float most = channel ? scale.y : scale.x;
    return kSplitScale ? most + float(channel ? scale_rest.y : scale_rest.x) : most;
  }

  // Pair j of a word of channel 0 or 1.
  __device__ u32 operands(int channel, u32 word, int j) const {
    if constexpr (!W::kGroup) {
      return bit_cast<u32>(centered(channel, word, j));
    } else if constexpr (kSame<T, bf16> && !kSplitScale && !W::kZeros) {
      return scaled(channel, masked(word, j), weight_of_field(j), W::kMidpoint);
    } else if constexpr (kSame<T, bf16> && !kSplitScale && W::kBits == 4) {
      // Widened to bytes, four codes at a time move their zero point to 16, an exact multiplier.
      const u32 lift = __byte_perm(0x00100010 - zeros, 0, channel ? 0x2222 : 0x0000);
      const u32 bytes = (word >> 4 * (j % 2) & 0x0f0f0f0f) + lift;
      return scaled(channel, __byte_perm(bytes, 0, j / 2 ? 0x4341 : 0x4240), 1, 16);
    } else {
      const Pair<T> q = centered(channel, word, j), high = both(scale, channel);
      return bit_cast<u32>(kSplitScale ? __hfma2(q, high, __hmul2(q, both(scale_rest, channel)))
                                       : __hmul2(q, high));
    }
  }

 private:
  __device__ static Pair<T> both(Pair<T> pair, int half) {
    return half ? Pair<T>(pair.y, pair.y) : Pair<T>(pair.x, pair.x);
  }

  // 2^exponent, twice. Written as bits, since the compiler does not fold conversions to bf16.
  __device__ static Pair<bf16> power_of_two(int exponent) {
    return bit_cast<Pair<bf16>>(u32(127 + exponent) * 0x00800080);
  }

  // An upper nibble stays where it is, which saves a shift and makes it count 16 times.
  __device__ static constexpr int weight_of_field(int j) { return W::kBits == 4 && j % 2 ? 16 : 1; }

  __device__ static u32 masked(u32 word, int j, u32 exponents = 0) {
    if (W::kBits == 8) return __byte_perm(word, exponents, j ? 0x5351 : 0x5250);
    return mask_and_flip(word >> j / 2 * 8, 0x000f000f * weight_of_field(j), exponents);
  }

  __device__ u32 scaled(int channel, u32 fields, int field_weight, int zero) const {
    const Pair<T> factor = __hmul2(scale, power_of_two(133 - 48 - log2(field_weight)));
    const Pair<T> offset = __hmul2(scale, __hneg2(power_of_two(log2(zero) - 48)));
    return bit_cast<u32>(
        __hfma2(bit_cast<Pair<T>>(fields), both(factor, channel), both(offset, channel)));
  }

  // code - zero, exactly.
  __device__ Pair<T> centered(int channel, u32 word, int j) const {
    const u32 zero = W::kZeros ? zeros : W::kMidpoint * 0x00010001;
    if constexpr (kSame<T, bf16>) {
      const Pair<T> offset = __hmul2(bit_cast<Pair<T>>(zero), __hneg2(power_of_two(133 - 48)));
      const Pair<T> factor = power_of_two(133 - 48 - log2(weight_of_field(j)));
      return __hfma2(bit_cast<Pair<T>>(masked(word, j)), factor, both(offset, channel));
    } else {
      // Under this exponent the field's last bit is worth 1: the floats are 1024 or 64, plus a
      // code.
      const u32 exponents = weight_of_field(j) == 1 ? 0x64006400 : 0x54005400;
      const Pair<T> offset = bit_cast<Pair<T>>(zero * weight_of_field(j) | exponents);
      return __hsub2(bit_cast<Pair<T>>(masked(word, j, exponents)), both(offset, channel));
    }
  }

  __device__ static int log2(int power) { return 31 - __clz(power); }
};

}  // namespace quantkit
