// int4 weights times e4m3 activations, on Hopper's 8-bit tensor cores.
//
// A byte below 16, read as an e4m3, is byte * 2^-9, because the subnormal numbers and the first
// normal ones share one step. So code - zero is an exact operand. A group's scale multiplies the
// group's sum, and the weights lose nothing.
#pragma once

#include "linear_tile.cuh"
#include "reduce.cuh"
#include "wgmma.cuh"

namespace quantkit {

// Of 32 inputs, the one whose code a lane finds where the tensor cores expect input `place`. The
// activations are stored in this order, which spares the weights any shuffle.
__device__ constexpr int input_at(int place) {
  return place / 16 * 8 + place % 16 / 4 * 2 + place % 2 * 16 + place % 4 / 2;
}

template <class T> struct RoundToFp8Args {
  const T* x;  // as in LinearArgs
  u8* y;       // rows of whole 128 inputs, filled with zeros
  float* scales;
  i64 x_stride;
};

__device__ inline u16 two_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// A block takes a token, and scales its largest input to e4m3's largest number.
template <class T, int kK, int kThreads>
__global__ void __launch_bounds__(kThreads) round_to_fp8(const RoundToFp8Args<T> args) {
  constexpr int kWidth = 128 * ceil_div(kK, 128), kRounds = ceil_div(kWidth, 32 * kThreads);
  __shared__ float scratch[kThreads / 32];
  let_next_kernel_start();
  wait_for_previous_kernel();
  Vec<T, 8> x[kRounds][4];
  float largest = 0x1p-64f;  // so that a row of zeros divides
#pragma unroll
  for (int i = 0; i < 4 * kRounds; ++i) {
    const int k = 32 * (i / 4 * kThreads + threadIdx.x) + i % 4 * 8;
    x[i / 4][i % 4] =
        k < kK ? load<8>(args.x + blockIdx.x * args.x_stride + k) : bit_cast<Vec<T, 8>>(uint4{});
  }
  Pair<T> top = round_pair<T>(0.f, 0.f);
#pragma unroll
  for (int i = 0; i < 16 * kRounds; ++i)
    top = __hmax2_nan(top, __habs2(bit_cast<Vec<Pair<T>, 4>>(x[i / 16][i / 4 % 4])[i % 4]));
  largest = Max::of(largest, Max::of(float(top.x), float(top.y)));
  largest = reduce_over_row<Max, kThreads>(largest, scratch);
  const float factor = __fdiv_rn(448.f, largest);
  if (threadIdx.x == 0) args.scales[blockIdx.x] = largest / 448.f;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const auto scaled = [&](int place) {
      return float(x[round][input_at(place) / 8][input_at(place) % 8]) * factor;
    };
    Vec<u16, 16> pairs;
#pragma unroll
    for (int i = 0; i < 16; ++i) pairs[i] = two_e4m3(scaled(2 * i), scaled(2 * i + 1));
    const int k = 32 * (round * kThreads + threadIdx.x);
    if (k < kWidth) store(reinterpret_cast<u16*>(args.y + i64(blockIdx.x) * kWidth + k), pairs);
  }
}

// Two lines of a warp's 16 channels, as four fragments of 32 inputs.
template <class P, int kChannels> struct Fp8Fragments {
  using W = typename P::W;
  static_assert(W::kChannelChunks == 2);  // `load` takes one element of a line's Words
  static constexpr int kGroups = W::kGroup ? 128 / W::kGroup : 1, kGroupSteps = 4 / kGroups;

  Vec<u32, 4> a[4];
  Scaling<typename P::T, W> groups[kGroups];

  // In shared memory, the first line is at `lines`.
  __device__ void load(ChannelTile<P, kChannels>& tile, const W& weight, u32 lines,
                       u32 tile_offset) {
    Vec<u32, 4> words[2];
#pragma unroll
    for (int line = 0; line < 2; ++line)
      words[line] = tile.load_words(lines + line * 32 * kChannels, tile_offset)[0];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) groups[group] = tile.next_group(weight);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i / 4, channel = i % 2;
      const u32 word = words[step / 2][step % 2 * 2 + channel];
      const u32 zeros = groups[step / kGroupSteps].zeros;
      a[step][i % 4] = W::Format::template fp8_operands<W::kZeros>(word, i / 2 % 2, zeros, channel);
      pin(a[step][i % 4]);
    }
  }

  __device__ float scale(int group, int channel) const {
    return W::kGroup ? groups[group].factor(channel) : 1.f;
  }
};

// A lane's sums over kInputs inputs, for its two channels and a tile's tokens.
//
// They are pairs of f16, which halves the registers and instructions that scaling each group takes.
// That adds an error of 0.1 to 0.2%, where rounding x to e4m3 has added 2.7%. For the sake of
// f16's range, a channel's scales are multiplied by its gain, a power of two, which drops whenever
// a scale would pass kLargestScale.
template <int kTokens, int kInputs> class Fp8Sums {
  // One product is at most 448 * 15 * 2^-9, so a sum stays under 53760.
  static constexpr float kLargestScale = 4096.f / kInputs;

 public:
  static constexpr int kPairs = kTokens / 4;  // even ones are the first channel's

  // Gives the scales that `add` applies to the two channels.
  __device__ void set_scales(const Vec<f32, 2>& scales) {
    const float largest = fmaxf(fabsf(scales[0]) * gains_[0], fabsf(scales[1]) * gains_[1]);
    if (largest > kLargestScale) make_room(scales);
#pragma unroll
    for (int i = 0; i < 2; ++i) scales_[i] = __float2half2_rn(scales[i] * gains_[i]);
  }

  __device__ void add(const u32 (&group_sums)[kPairs]) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs_[i] = __hfma2(bit_cast<Pair<f16>>(group_sums[i]), scales_[i % 2], pairs_[i]);
  }

  // The sums as the 16-bit wgmma would have left them. `x_scales` starts at the tile's first token.
  template <class T> __device__ void widen(const float* x_scales, float* sums) const {
    const float losses[2] = {__fdividef(0x1p9f, gains_[0]), __fdividef(0x1p9f, gains_[1])};
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const float sum = float(i % 2 ? pairs_[i / 2].y : pairs_[i / 2].x);
      const float x_scale = x_scales[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
      sums[i] = sum * (losses[i / 2 % 2] / kSumGain<T>) * x_scale;
    }
  }

 private:
  __device__ static float leading_bit(float x) {
    return __uint_as_float(__float_as_uint(x) & 0x7f800000);
  }

  // For scales at least twice as large as these, so that it is seldom needed again.
  __device__ void make_room(const Vec<f32, 2>& scales) {
#pragma unroll
    for (int channel = 0; channel < 2; ++channel) {
      const float fitting =
          __fdividef(leading_bit(kLargestScale / 4), leading_bit(scales[channel]));
      const float gain = fminf(fitting, gains_[channel]);
      const Pair<f16> drop = __float2half2_rn(__fdividef(gain, gains_[channel]));
#pragma unroll
      for (int i = channel; i < kPairs; i += 2) pairs_[i] = __hmul2(pairs_[i], drop);
      gains_[channel] = gain;
    }
  }

  Pair<f16> pairs_[kPairs] = {}, scales_[2];
  float gains_[2] = {0x1p64f, 0x1p64f};
};

}  // namespace quantkit
