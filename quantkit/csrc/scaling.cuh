// The scales that a number format's policy applies as it turns codes into tensor-core operands.
#pragma once

#include "ptx.cuh"

namespace quantkit {

// Every policy's operands are this many times too small, and the epilogue makes up for it.
template <class T> constexpr float kSumGain = kSame<T, bf16> ? 0x1p48f : 1.f;

// The low or the high half of a pair, twice.
template <class Two> __device__ Two both(Two pair, int half) {
  return half ? Two(pair.y, pair.y) : Two(pair.x, pair.x);
}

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

  // Pair j of a word of channel 0 or 1: two weights in T, or levels where a channel has one scale.
  __device__ u32 operands(int channel, u32 word, int j) const {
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
