// A packed weight: where its codes, scales and zero points lie.
//
// A 128-byte line holds 64 inputs of R = 16 / bits channels. A 16-byte chunk holds 8R consecutive
// inputs of one channel, so one scale covers it. In word t of a chunk, fields j and j + R lie 16
// bits apart and hold inputs 8j + 2t and 8j + 2t + 1. We call them pair j. For example, int4 word 1
// has inputs 2 10 18 26 3 11 19 27, from the lowest nibble up.
//
// Codes of 3, 5 or 6 bits have int4's geometry. Their line holds two planes, of 32 bytes for each
// bit, and a chunk has a word for each bit of a plane. `Format::word` makes word t from those.
#pragma once

#include "schemes.cuh"

namespace quantkit {

// kGroup is 0 where a channel has one scale.
template <class Policy, class ScaleType, int kGroupValue, bool kZerosValue, int kNValue,
          int kKValue>
struct Weight {
  using Format = Policy;
  using Word = typename Format::Word;
  using Scale = ScaleType;
  static constexpr bool kByteScales = sizeof(Scale) == 1;
  using Scales = typename Either<kByteScales, u32, Scale>::Type;  // what one load brings
  static constexpr int kBits = Format::kBits, kGroup = kGroupValue, kN = kNValue, kK = kKValue;
  static constexpr bool kZeros = kZerosValue;
  static constexpr int kGroups = kGroup ? ceil_div(kK, kGroup) : 1;
  static constexpr int kLineChannels = kBits == 8 ? 2 : 4, kLineBytes = 8 * kBits * kLineChannels;
  static constexpr int kLines = ceil_div(kK, 64);  // in one row of lines
  static constexpr int kLineRows = ceil_div(kN, kLineChannels);
  static constexpr int kChunkPairs = kLineChannels;  // in each word
  static constexpr int kChunkInputs = 8 * kChunkPairs;
  static constexpr int kChannelChunks = 64 / kChunkInputs;  // in one line
  static constexpr int kLowWords = Format::kLowBits * kLineChannels / 4;  // of a chunk
  static constexpr int kHighWords = Format::kHighBits;
  static constexpr int kHighPlane = 32 * kLowWords;  // the byte of a line at which it starts

  const u8* bytes;
  const Scale* scales;  // [N, kGroups]
  const u8* extra;      // zero points, likewise, or a float for each channel, or nothing

  __device__ const u8* line(int row, int index) const {
    return bytes + (i64(row) * kLines + index) * kLineBytes;
  }

  // One matrix of a stack.
  __device__ Weight expert(int index) const {
    const i64 groups = i64(index) * kN * kGroups;
    const i64 floats = Format::kTensorScale ? i64(index) * kN : 0;
    return {line(index * kLineRows, 0), scales + groups, extra + (kZeros ? groups : 4 * floats)};
  }

  // The chunk that holds input k of channel n, in a plane that starts at `plane`.
  template <int kWords> __device__ static const u8* chunk(const u8* plane, u32 n, u32 k) {
    return Weight{plane}.line(n / kLineChannels, k / 64) +
           (n % kLineChannels * kChannelChunks + k % 64 / kChunkInputs) * (4 * kWords);
  }

  __device__ static u32 group_of(u32 k) {
    if constexpr (kGroup) return k / kGroup;
    else return 0;
  }

  __device__ Scale scale(int n, int group) const { return scales[i64(n) * kGroups + group]; }

  // kCount scales from a multiple of kCount on, where the row has `left` more. Only bytes come
  // several at a time. They stay in one word, since taking them apart would wait for the load.
  template <int kCount> __device__ Scales scales_from(int n, int group, int left) const {
    if constexpr (kCount == 1) {
      return scale(n, group);
    } else if constexpr (kGroups % kCount == 0) {
      using Bits = typename BitsOf<kCount>::Type;
      return *reinterpret_cast<const Bits*>(scales + i64(n) * kGroups + group);
    } else {
      u32 word = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) word |= i < left ? scale(n, group + i) << 8 * i : 0;
      return word;
    }
  }

  __device__ float tensor_scale(int n) const {
    return Format::kTensorScale ? reinterpret_cast<const float*>(extra)[n] : 1.f;
  }

  __device__ u32 zero(int n, int group) const {
    if constexpr (kZeros) return extra[i64(n) * kGroups + group];
    else return Format::kMidpoint;
  }

  __device__ void prefetch_scales(int n, int channels) const {
    const int groups = max(min(channels, kN - n), 0) * kGroups;
    prefetch(scales + i64(n) * kGroups, groups * sizeof(Scale));
    if (kZeros) prefetch(extra + i64(n) * kGroups, groups);
  }

  // Asks L2 for the same run of lines in each row of some channels, and perhaps for their scales.
  __device__ void prefetch_tile(int n, int channels, int first_line, int lines, int lane,
                                bool with_scales = true) const {
    channels = min(channels, kN - n), lines = min(lines, kLines - first_line);
    if (channels <= 0 || lines <= 0) return;
    if (lane == 0 && with_scales) prefetch_scales(n, channels);
    for (int row = lane; row * kLineChannels < channels; row += 32)
      prefetch(line(n / kLineChannels + row, first_line), lines * kLineBytes);
  }
};

// A weight whose origin has moved to some channel and input. From there it can address whole lines
// and groups further on, and the channels that are left in the same line.
template <class W> struct Cursor {
  W weight;
  const u8* high_plane;

  __device__ static Cursor of(const W& weight) { return {weight, weight.bytes + W::kHighPlane}; }

  __device__ const u8* low(u32 n, u32 k) const {
    return W::template chunk<W::kLowWords>(weight.bytes, n, k);
  }
  __device__ const u8* high(u32 n, u32 k) const {
    return W::template chunk<W::kHighWords>(high_plane, n, k);
  }

  __device__ Cursor from(int n, int k) const {
    const i64 group = i64(n) * W::kGroups + W::group_of(k);
    const u8* const extra = W::kZeros ? weight.extra + group : weight.extra;
    return {{low(n, k), weight.scales + group, extra}, high(n, k)};
  }
};

// Of the kWords that a chunk has in one plane, those that hold its kCount words from `first` on.
template <int kWords, int kCount> struct PlaneWords {
  static constexpr int kStored = kWords ? ceil_div(kCount * kWords, 4) : 1;
  Vec<u32, kStored> stored;

  __device__ static PlaneWords at(const u8* chunk, u32 first) {
    if constexpr (!kWords) return {};
    return {load<kStored>(reinterpret_cast<const u32*>(chunk) + first * kWords / 4)};
  }

  __device__ u32 operator[](int t) const { return stored[t * kWords / 4]; }
};

// kCount (2, 4 or 8) weights of channel n from input k on, a multiple of kCount, in fp32.
template <int kCount, class W>
__device__ Vec<f32, kCount> load_weights(const W& weight, u32 n, u32 k) {
  using Format = typename W::Format;
  const auto start = Cursor<W>::of(weight);
  const u32 first = k % 8 / 2;
  const auto low = PlaneWords<W::kLowWords, kCount / 2>::at(start.low(n, k), first);
  const auto high = PlaneWords<W::kHighWords, kCount / 2>::at(start.high(n, k), first);
  float scale;
  if constexpr (!W::kByteScales) scale = float(weight.scale(n, W::group_of(k)));
  else scale = Format::scale(weight.scale(n, W::group_of(k)), weight.tensor_scale(n));
  const u32 zero = weight.zero(n, W::group_of(k));
  Vec<f32, kCount> values;
#pragma unroll
  for (int t = 0; t < kCount / 2; ++t) {
    const auto word = Format::word(low[t], high[t], first + t);
    const auto pair = Format::levels(word, k % W::kChunkInputs / 8, zero);
    values[2 * t] = __fmul_rn(float(pair.x), scale);
    values[2 * t + 1] = __fmul_rn(float(pair.y), scale);
  }
  return values;
}

}  // namespace quantkit
