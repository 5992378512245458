// One warp's 16 channels in the two matmul kernels that stage their operands in shared memory.
//
// There, weights and activations are both rows of 128 bytes (a line, or 64 inputs of a token) under
// TMA's swizzle. Fragment rows g and g + 8 stand for channels 2g and 2g + 1: ldmatrix
// then meets no bank conflict, and a lane's outputs are neighbours in y. Lines of two planes have
// another length, which no swizzle fits, so they lie one after the other.
#pragma once

#include "linear.cuh"

namespace quantkit {

__device__ inline u32 swizzled_offset(u32 row, u32 chunk) {
  return row * 128 + (chunk ^ row % 8) * 16;
}

// Where the 16 bytes `unit` of a line lie, if kRowsBefore rows of activations precede the lines.
template <class W, int kRowsBefore = 0> __device__ u32 line_offset(u32 row, u32 unit) {
  if constexpr (W::kLineBytes == 128) return swizzled_offset(kRowsBefore + row, unit);
  else return kRowsBefore * 128 + row * W::kLineBytes + 16 * unit;
}

struct Tokens {
  int first, count;
};

// A gate in halves is the exception. There, rows g and g + 8 stand for a gate channel and its
// partner, and a block's kChannels are half from the gate and then half from the partners.
template <class P, int kChannels> class ChannelTile {
  using T = typename P::T;
  using W = typename P::W;
  static constexpr bool kHalves = P::kGate == Gate::halves;
  static constexpr int kPartner = kHalves ? P::kOutputs : 1;
  // Groups whose scales a lane loads together. Bytes come a line's worth at a time.
  static constexpr int kLaneGroups = W::kByteScales ? 64 / W::kGroup : 1;

 public:
  // The row of lines of the weight that goes to `row` of a block's shared memory.
  __device__ static int line_row(int block_channel, int row) {
    constexpr int kHalfRows = kChannels / 2 / W::kLineChannels;
    if constexpr (!kHalves) return block_channel / W::kLineChannels + row;
    return (block_channel / 2 + row / kHalfRows * kPartner) / W::kLineChannels + row % kHalfRows;
  }

  // The tile starts at `first_channel` of the expert's weight, and reads it from line `first_line`
  // (even) on.
  __device__ void start(const LinearArgs<T, W>& args, int expert, int first_channel,
                        int first_line) {
    channel_ = kHalves ? first_channel / 2 + lane() / 4 : first_channel + lane() / 4 * 2;
    expert_start_ = expert * W::kN;
    group_ = W::group_of(64 * first_line), taken_ = 0;
    fetch_groups(args.weight);
    if constexpr (!W::kGroup) scaling_ = fetched_groups(0);
    affine_[0] = {args, expert, channel_}, affine_[1] = {args, expert, channel_ + kPartner};
  }

  // Of one line. Element i has the lane's word of chunks 2i and 2i + 1 of both its channels.
  using Words = Vec<Vec<typename W::Word, 4>, W::kChannelChunks / 2>;

  // The line lies in shared memory at `lines`, in which this tile starts at channel `tile_offset`.
  __device__ static Words load_words(u32 lines, u32 tile_offset) {
    Words words;
#pragma unroll
    for (int i = 0; i < W::kChannelChunks / 2; ++i) {
      const auto low = load_plane<W::kLowWords>(lines, tile_offset, i);
      const auto high = load_plane<W::kHighWords>(lines + W::kHighPlane, tile_offset, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) words[i][j] = W::Format::word(low[j], high[j], lane() % 4);
    }
    return words;
  }

  // The scales and zero points of the lane's channels, one group further on. That is number
  // `index` of the kLaneGroups that were loaded together.
  __device__ const Scaling<T, W>& next_group(const W& weight, int index = 0) {
    if constexpr (W::kGroup) {
      if (index == 0 && taken_ % 4 == 0) {
#pragma unroll
        for (int i = 0; i < kLaneGroups; ++i) held_[i] = fetched_groups(i);
        fetch_groups(weight);
      }
      const auto take = [&](auto held) {
        return bit_cast<decltype(held)>(__shfl_sync(kWholeWarp, bit_cast<u32>(held), taken_, 4));
      };
      scaling_.scale = take(held_[index].scale);
      if constexpr (Scaling<T, W>::kSplitScale) scaling_.scale_rest = take(held_[index].scale_rest);
      if constexpr (W::kZeros) scaling_.zeros = take(held_[index].zeros);
      taken_ += index == kLaneGroups - 1;
    }
    return scaling_;
  }

  // The four fragments of the next line. `odd` is the line's parity, known when compiling.
  __device__ void dequantize(const W& weight, const Words& words, bool odd, Vec<u32, 4> (&a)[4]) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if constexpr (W::kGroup)
        if ((64 * odd + 16 * step) % W::kGroup == 0)
          next_group(weight, 16 * step / W::kGroup % kLaneGroups);
      const int chunk = 16 * step / W::kChunkInputs, j = 2 * step % W::kChunkPairs;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[step][i] = scaling_.operands(i % 2, words[chunk / 2][chunk % 2 * 2 + i % 2], j + i / 2);
    }
  }

  // Writes fragment f of the sums of `tokens`: this tile's channels for 8 of them.
  __device__ void write(const LinearArgs<T, W>& args, Tokens tokens, int f,
                        const float* sums) const {
    const int offset = lane() % 4 * 2,
              column = P::kGate == Gate::interleaved ? channel_ / 2 : channel_;
    const int tokens_left = column < P::kOutputs ? tokens.count - offset : 0;
    T* const corner = args.y + i64(tokens.first + offset) * P::kYStride + column;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float first = affine_[0](sums[i]), second = affine_[1](sums[i + 2]);
      const Pair<T> pair = round_pair<T>(P::activated(first), P::activated(second));
      T* target = corner + i64(8 * f + i) * P::kYStride;
      if constexpr (P::kGated) {
        store_if(8 * f + i < tokens_left, target, bit_cast<u16>(T(P::gated(args, first, second))));
      } else if constexpr (W::kN % 2 == 0) {
        store_if(8 * f + i < tokens_left, target, bit_cast<u32>(pair));
      } else if (8 * f + i < tokens_left) {
        target[0] = pair.x;
        if (channel_ + 1 < W::kN) target[1] = pair.y;
      }
    }
  }

  // Likewise for the sum of kParts fragments that lie `stride` apart, added in order.
  template <int kParts>
  __device__ void write_sum(const LinearArgs<T, W>& args, Tokens tokens, int f,
                            const Vec<f32, 4>* parts, int stride) const {
    Vec<f32, 4> sums = parts[0];
#pragma unroll
    for (int part = 1; part < kParts; ++part) {
      const Vec<f32, 4> more = parts[part * stride];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += more[i];
    }
    write(args, tokens, f, sums.values);
  }

 private:
  __device__ static u32 lane() { return threadIdx.x % 32; }

  // Where in the block's lines row g + 8 * second of the fragment lies.
  __device__ static u32 stored_channel(u32 tile_offset, u32 g, u32 second) {
    return kHalves ? tile_offset / 2 + g + second * (kChannels / 2) : tile_offset + g * 2 + second;
  }

  // The stored words of a plane that hold element i of `Words`. A chunk has kWords of them.
  template <int kWords>
  __device__ static Vec<u32, 4> load_plane(u32 plane, u32 tile_offset, int i) {
    Vec<u32, 4> words = {};
    if constexpr (kWords == 4) {
      const u32 channel = stored_channel(tile_offset, lane() % 8, lane() / 8 % 2);
      const u32 chunk = channel % W::kLineChannels * W::kChannelChunks + lane() / 16;
      words = load_matrices(plane + line_offset<W>(channel / W::kLineChannels, chunk + 2 * i));
    } else if constexpr (kWords > 0) {
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const u32 channel = stored_channel(tile_offset, lane() / 4, second);
        const u32 word = channel % 4 * 2 * kWords + lane() % 4 * kWords / 4;
        const u32 at = plane + channel / 4 * W::kLineBytes + 4 * word;
        Vec<u32, 2> both;
        if constexpr (kWords == 1) both = load_shared<2>(at);
        else both = {load_shared<1>(at)[0], load_shared<1>(at + 4 * kWords)[0]};
        words[second] = both[0], words[2 + second] = both[1];
      }
    }
    return words;
  }

  // The lane's first or second channel, within the whole stack and never past its matrix.
  __device__ int channel(int i) const {
    return expert_start_ + min(channel_ + i * kPartner, W::kN - 1);
  }

  // The four lanes that share two channels each load a quarter of the next groups, one turn before
  // they are needed. That hides the latency, and works for any count of groups.
  __device__ void fetch_groups(const W& weight) {
    constexpr int kLast = (W::kGroups - 1) / kLaneGroups * kLaneGroups;
    const int group = min(group_ + kLaneGroups * int(lane() % 4), kLast);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int n = channel(i);
      fetched_scales_[i] = weight.template scales_from<kLaneGroups>(n, group, W::kGroups - group);
      fetched_zeros_[i] = weight.zero(n, group);
    }
    group_ += 4 * kLaneGroups;
  }

  __device__ Scaling<T, W> fetched_groups(int index) const {
    const u32 zeros = fetched_zeros_[0] | fetched_zeros_[1] << 16;
    return Scaling<T, W>::of(fetched_scales_[0], fetched_scales_[1], zeros, index);
  }

  int channel_, expert_start_, group_;
  u32 taken_, fetched_zeros_[2];
  typename W::Scales fetched_scales_[2];
  Scaling<T, W> held_[kLaneGroups], scaling_;
  typename P::Affine affine_[2];
};

}  // namespace quantkit
