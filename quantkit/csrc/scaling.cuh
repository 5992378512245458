// What every number format's policy builds on, and the scales that it applies as it turns codes
// into tensor-core operands.
#pragma once

#include "ptx.cuh"

namespace quantkit {

// Every policy's operands are this many times too small, and the epilogue makes up for it.
template <class T> constexpr float kSumGain = kSame<T, bf16> ? 0x1p48f : 1.f;

// How a policy's codes are stored, unless it says otherwise. planes.cuh does.
template <int kBitsValue> struct OnePlane {
  static constexpr int kBits = kBitsValue, kLowBits = kBits, kHighBits = 0;
  static constexpr int kMidpoint = 1 << (kBits - 1);  // the zero point, if none is stored
  static constexpr bool kTensorScale = false;
  using Word = u32;
  __device__ static Word word(u32 low, u32, u32) { return low; }
};

// 2^exponent, twice. Written as bits, since the compiler does not fold conversions to bf16.
__device__ inline Pair<bf16> power_of_two(int exponent) {
  return bit_cast<Pair<bf16>>(u32(127 + exponent) * 0x00800080);
}

// The low or the high half of a pair, twice.
template <class Two> __device__ Two both(Two pair, int half) {
  return half ? Two(pair.y, pair.y) : Two(pair.x, pair.x);
}

// One group of two channels, in the low and high halves of each field.
template <class T, class W> struct Scaling {
  // A scale of another type than T is split in two, so that the weight is still rounded only once.
  static constexpr bool kSplitScale = !kSame<T, typename W::Scale> && !W::kByteScales;
  Pair<T> scale, scale_rest;
  u32 zeros;

  // Group `index` of those that `W::scales_from` loaded for each channel.
  __device__ static Scaling of(typename W::Scales low, typename W::Scales high, u32 zeros,
                               int index) {
    if constexpr (W::kByteScales) {
      const u32 bytes = __byte_perm(low, high, 0x0400 + 0x0101 * index) & 0x00ff00ff;
      const Pair<T> scale = W::Format::template scales<T>(bytes);
      return {scale, scale, zeros};
    } else if constexpr (kSplitScale) {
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

  // Pair j of a word of channel 0 or 1: two weights in T, or levels where a channel has one scale.
  __device__ u32 operands(int channel, typename W::Word word, int j) const {
    return W::Format::operands(*this, channel, word, j);
  }

  // The operands for two exact levels.
  __device__ u32 apply(int channel, Pair<T> q) const {
    if constexpr (!W::kGroup) return bit_cast<u32>(q);
    const Pair<T> high = both(scale, channel);
    return bit_cast<u32>(kSplitScale ? __hfma2(q, high, __hmul2(q, both(scale_rest, channel)))
                                     : __hmul2(q, high));
  }
};

}  // namespace quantkit
