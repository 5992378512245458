// A packed weight: where its codes, scales and zero points lie.
//
// A 128-byte line holds 64 inputs of R = 16 / bits channels. A 16-byte chunk holds 8R consecutive
// inputs of one channel, so one scale covers it. In word t of a chunk, fields j and j + R lie 16
// bits apart and hold inputs 8j + 2t and 8j + 2t + 1. We call them pair j. For example, int4 word 1
// has inputs 2 10 18 26 3 11 19 27, from the lowest nibble up.
#pragma once

#include "schemes.cuh"

namespace quantkit {

// kGroup is 0 where a channel has one scale.
template <class Policy, class ScaleType, int kGroupValue, bool kZerosValue, int kNValue,
          int kKValue>
struct Weight {
  using Format = Policy;
  using Scale = ScaleType;
  static constexpr int kBits = Format::kBits, kGroup = kGroupValue, kN = kNValue, kK = kKValue;
  static constexpr bool kZeros = kZerosValue;
  static constexpr int kGroups = kGroup ? ceil_div(kK, kGroup) : 1;
  static constexpr int kLineChannels = 16 / kBits;
  static constexpr int kLines = ceil_div(kK, 64);  // in one row of lines
  static constexpr int kLineRows = ceil_div(kN, kLineChannels);
  static constexpr int kChunkPairs = kLineChannels;  // in each word
  static constexpr int kChunkInputs = 8 * kChunkPairs;
  static constexpr int kChannelChunks = 64 / kChunkInputs;  // in one line

  const u8* bytes;
  const Scale* scales;  // [N, kGroups]
  const u8* zeros;      // likewise, if kZeros

  __device__ const u8* line(int row, int index) const {
    return bytes + (i64(row) * kLines + index) * 128;
  }

  // One matrix of a stack.
  __device__ Weight expert(int index) const {
    const i64 groups = i64(index) * kN * kGroups;
    return {line(index * kLineRows, 0), scales + groups, kZeros ? zeros + groups : zeros};
  }

  // The chunk that holds input k of channel n.
  __device__ const u8* chunk(u32 n, u32 k) const {
    return line(n / kLineChannels, k / 64) +
           (n % kLineChannels * kChannelChunks + k % 64 / kChunkInputs) * 16;
  }

  // With its origin moved to channel n and input k. From there it can address whole lines and
  // groups further on, and the channels that are left in the same line.
  __device__ Weight from(int n, int k) const {
    const i64 group = i64(n) * kGroups + group_of(k);
    return {chunk(n, k), scales + group, kZeros ? zeros + group : zeros};
  }

  __device__ static u32 group_of(u32 k) {
    if constexpr (kGroup) return k / kGroup;
    else return 0;
  }

  __device__ Scale scale(int n, int group) const { return scales[i64(n) * kGroups + group]; }

  __device__ u32 zero(int n, int group) const {
    if constexpr (kZeros) return zeros[i64(n) * kGroups + group];
    else return Format::kMidpoint;
  }

  __device__ void prefetch_scales(int n, int channels) const {
    const int groups = max(min(channels, kN - n), 0) * kGroups;
    prefetch(scales + i64(n) * kGroups, groups * sizeof(Scale));
    if (kZeros) prefetch(zeros + i64(n) * kGroups, groups);
  }

  // Asks L2 for the scales of some channels, and for the same run of lines in each of their rows.
  __device__ void prefetch_tile(int n, int channels, int first_line, int lines, int lane) const {
    channels = min(channels, kN - n), lines = min(lines, kLines - first_line);
    if (channels <= 0 || lines <= 0) return;
    if (lane == 0) prefetch_scales(n, channels);
    for (int row = lane; row * kLineChannels < channels; row += 32)
      prefetch(line(n / kLineChannels + row, first_line), lines * 128);
  }
};

// kCount (2, 4 or 8) weights of channel n from input k on, a multiple of kCount, in fp32.
template <int kCount, class W>
__device__ Vec<f32, kCount> load_weights(const W& weight, u32 n, u32 k) {
  const auto words = load<kCount / 2>(reinterpret_cast<const u32*>(weight.chunk(n, k)) + k % 8 / 2);
  const float scale = float(weight.scale(n, W::group_of(k)));
  const u32 zero = weight.zero(n, W::group_of(k));
  Vec<f32, kCount> values;
#pragma unroll
  for (int t = 0; t < kCount / 2; ++t) {
    const auto pair = W::Format::levels(words[t], k % W::kChunkInputs / 8, zero);
    values[2 * t] = __fmul_rn(float(pair.x), scale);
    values[2 * t + 1] = __fmul_rn(float(pair.y), scale);
  }
  return values;
}

}  // namespace quantkit
