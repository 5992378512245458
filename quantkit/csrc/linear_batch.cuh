// The fused matmul for batches on any GPU from sm_80: mma.sync behind a cp.async pipeline.
//
// A block owns kChannels channels and kTokens tokens, and cuts K into kSplit slices so that a small
// N still occupies many warps. A warp owns 32 channels of one slice. Each stage holds the next line
// of every slice. The slices' sums meet in shared memory and are added in a fixed order.
#pragma once

#include "linear_tile.cuh"

namespace quantkit {

template <class P, int kTokens, int kChannels, int kSplit, int kStages>
__global__ void __launch_bounds__(kChannels * kSplit) linear_batch(const typename P::Args args) {
  using T = typename P::T;
  using W = typename P::W;
  using Tile = ChannelTile<P, kChannels>;
  constexpr int kLineRows = kChannels / W::kLineChannels, kFragments = kTokens / 8;
  constexpr int kSliceBytes = kTokens * 128 + kLineRows * W::kLineBytes;
  constexpr int kLineUnits = W::kLineBytes / 16;
  constexpr int kSliceLines = 2 * ceil_div(W::kLines, 2 * kSplit);  // even, as groups span two
  extern __shared__ __align__(128) u8 shared[];
  const int slice = threadIdx.x / kChannels, thread = threadIdx.x % kChannels, lane = thread % 32;
  const int first_channel = blockIdx.x * kChannels, first_line = slice * kSliceLines;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (P::kRouted && blockIdx.y >= *args.routes.tile_count) return;
  const int dense_first = blockIdx.y * kTokens;
  const ExpertTile tokens = P::kRouted ? args.routes.tiles[blockIdx.y]
                                       : ExpertTile{0, dense_first, args.tokens - dense_first};
  const W weight = args.weight.expert(tokens.expert);
  const auto stage = [&](int step) {
    return shared_address(shared) + (step % kStages * kSplit + slice) * kSliceBytes;
  };

  // Whatever lies past the end of M, N or K arrives as zeros.
  const auto fetch = [&](int step) {
    if (step < kSliceLines) {
      const int line = first_line + step, chunk = thread % 8, k = 64 * line + 8 * chunk;
#pragma unroll
      for (int i = 0; i < ceil_div(8 * kTokens, kChannels); ++i) {
        const int row = (i * kChannels + thread) / 8;
        const bool valid = row < tokens.count && k < W::kK;
        const T* source = valid ? args.x + (tokens.first + row) * args.x_stride + k : args.x;
        if (row < kTokens) copy_async(stage(step) + swizzled_offset(row, chunk), source, valid);
      }
#pragma unroll
      for (int i = 0; i < ceil_div(kLineUnits, W::kLineChannels); ++i) {
        const int row = (i * kChannels + thread) / kLineUnits;
        const int unit = kLineUnits == 8 ? chunk : (i * kChannels + thread) % kLineUnits;
        const int line_row = Tile::line_row(first_channel, row);
        const bool valid = line_row < W::kLineRows && line < W::kLines;
        const u8* source = valid ? weight.line(line_row, line) + 16 * unit : weight.bytes;
        if (kLineUnits % W::kLineChannels == 0 || row < kLineRows)
          copy_async(stage(step) + line_offset<W, kTokens>(row, unit), source, valid);
      }
    }
    commit_copies();
  };

#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  const int warp_offset = thread / 32 * 32;
  Tile tiles[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    tiles[i].start(args, tokens.expert, first_channel + warp_offset + 16 * i, first_line);

  Vec<f32, 4> sums[2][kFragments] = {};
#pragma unroll 1
  for (int even_step = 0; even_step < kSliceLines; even_step += 2) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int step = even_step + odd;
      wait_for_copies<kStages - 2>();
      __syncthreads();  // this stage is whole, and every warp has left the one that is filled next
      fetch(step + kStages - 1);
      Vec<u32, 4> a[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto words = tiles[i].load_words(stage(step) + kTokens * 128, warp_offset + 16 * i);
        tiles[i].dequantize(args.weight, words, odd, a[i]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          const auto b =
              load_matrices(stage(step) + swizzled_offset(8 * f + lane % 8, 4 * half + lane / 8));
#pragma unroll
          for (int i = 0; i < 4; ++i)
            mma<T>(sums[i % 2][f].values, a[i % 2][2 * half + i / 2], b[i / 2 * 2],
                   b[i / 2 * 2 + 1]);
        }
    }
  }

  __syncthreads();
  auto* partial = reinterpret_cast<Vec<f32, 4>(*)[kFragments][kSplit][kChannels]>(shared);
#pragma unroll
  for (int i = 0; i < 2; ++i)
#pragma unroll
    for (int f = 0; f < kFragments; ++f) partial[i][f][slice][thread] = sums[i][f];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i)
    for (int f = slice; f < kFragments; f += kSplit)
      tiles[i].template write_sum<kSplit>(args, {tokens.first, tokens.count}, f,
                                          &partial[i][f][0][thread], kChannels);
}

}  // namespace quantkit
