// The fused matmul for batches on any GPU from sm_80: mma.sync behind a cp.async pipeline.
//
// A block owns kChannels channels and kTokens tokens, and cuts K into kSplit slices so that a small
// N still occupies many warps. A warp owns kTiles * 16 channels of one slice. Each slice has a ring
// of lines and a barrier of its own, so that one multiplies while another waits. The slices' sums
// meet in shared memory and are added in a fixed order.
#pragma once

#include "linear_tile.cuh"

namespace quantkit {

template <class P, int kTokens, int kChannels, int kSplit, int kTiles, int kStages>
__global__ void __launch_bounds__(2 * kChannels / kTiles * kSplit, 1)
    linear_batch(const typename P::Args args) {
  using T = typename P::T;
  using W = typename P::W;
  using Tile = ChannelTile<P, kChannels>;
  constexpr int kThreads = 2 * kChannels / kTiles;  // of a slice
  constexpr int kLineRows = kChannels / W::kLineChannels, kFragments = kTokens / 8;
  constexpr int kStageBytes = kTokens * 128 + kLineRows * W::kLineBytes;
  constexpr int kLineUnits = W::kLineBytes / 16;
  constexpr int kSliceLines = 2 * ceil_div(W::kLines, 2 * kSplit);  // even, as groups span two
  constexpr bool kWholeLines = W::kK == 64 * kSliceLines * kSplit;
  extern __shared__ __align__(128) u8 shared[];
  const int slice = threadIdx.x / kThreads, thread = threadIdx.x % kThreads, lane = thread % 32;
  const int first_channel = blockIdx.x * kChannels, first_line = slice * kSliceLines;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (P::kRouted && blockIdx.y >= *args.routes.tile_count) return;
  const int dense_first = blockIdx.y * kTokens;
  const ExpertTile tokens = P::kRouted ? args.routes.tiles[blockIdx.y]
                                       : ExpertTile{0, dense_first, args.tokens - dense_first};
  const W weight = args.weight.expert(tokens.expert);
  const auto stage = [&](u32 step) {
    return shared_address(shared) + (slice * kStages + step % kStages) * kStageBytes;
  };

  // Whatever lies past the end of M, N or the slice arrives as zeros, and its address is not read.
  const int first_k = 64 * first_line + thread % 8 * 8;
  const T* const x = args.x + (tokens.first + thread / 8) * args.x_stride + first_k;
  const auto fetch = [&](int step) {
    const bool has_inputs = step < kSliceLines && (kWholeLines || first_k + 64 * step < W::kK);
    const bool has_line = step < kSliceLines && (kWholeLines || first_line + step < W::kLines);
#pragma unroll
    for (int above = 0; above < kTokens; above += kThreads / 8) {
      const int row = above + thread / 8;
      if (above + kThreads / 8 <= kTokens || row < kTokens)
        copy_async(stage(step) + swizzled_offset(row, thread % 8),
                   x + above * args.x_stride + 64 * step, has_inputs && row < tokens.count);
    }
#pragma unroll
    for (int before = 0; before < kLineRows * kLineUnits; before += kThreads) {
      const int row = (before + thread) / kLineUnits, unit = (before + thread) % kLineUnits;
      const int line_row = Tile::line_row(first_channel, row);
      if (before + kThreads <= kLineRows * kLineUnits || row < kLineRows)
        copy_async(stage(step) + line_offset<W, kTokens>(row, unit),
                   weight.line(line_row, first_line) + 16 * unit + step * W::kLineBytes,
                   has_line && (W::kN % kChannels == 0 || line_row < W::kLineRows));
    }
    commit_copies();
  };

#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  const int warp_offset = thread / 32 * 16 * kTiles;
  Tile tiles[kTiles];
#pragma unroll
  for (int i = 0; i < kTiles; ++i)
    tiles[i].start(args, tokens.expert, first_channel + warp_offset + 16 * i, first_line);

  Vec<f32, 4> sums[kTiles][kFragments] = {};
  // Unrolled so, stages and the turns of scales are constants, which saves a tenth of the time.
#pragma unroll 4
  for (int even_step = 0; even_step < kSliceLines; even_step += 2) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int step = even_step + odd;
      // After these, this stage is whole, and every warp has left the one that is filled next.
      wait_for_copies<kStages - 2>();
      if constexpr (kThreads == 32) __syncwarp();
      else sync_threads<kThreads>(1 + slice);
      typename Tile::Words words[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        words[i] = Tile::load_words(stage(step) + kTokens * 128, warp_offset + 16 * i);
      if (kTokens < 64) fetch(step + kStages - 1);  // wider tiles hide it among their products
      Vec<u32, 4> a[kTiles][4];
#pragma unroll
      for (int i = 0; i < kTiles; ++i) tiles[i].dequantize(args.weight, words[i], odd, a[i]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 inputs = stage(step) + swizzled_offset(lane % 8, 4 * half + lane / 8);
#pragma unroll
        for (int f = 0; f < kFragments; f += 2) {
          // Two fragments take turns, so that no mma waits for the one just before it.
          const Vec<u32, 4> b[] = {load_matrices(inputs + 1024 * f),
                                   load_matrices(inputs + 1024 * (f + 1))};
#pragma unroll
          for (int k = 0; k < 2; ++k)
#pragma unroll
            for (int i = 0; i < 2 * kTiles; ++i)
              mma<T>(sums[i / 2][f + i % 2].values, a[i / 2][2 * half + k], b[i % 2][2 * k],
                     b[i % 2][2 * k + 1]);
        }
        if (kTokens >= 64 && half == 0) fetch(step + kStages - 1);
      }
    }
  }

  wait_for_copies<0>();  // the last zeros must not land among the sums
  if constexpr (kSplit > 1) __syncthreads();
  auto* partial = reinterpret_cast<Vec<f32, 4>(*)[kFragments][kSplit][kThreads]>(shared);
#pragma unroll
  for (int i = 0; i < kTiles; ++i)
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      if constexpr (kSplit > 1) partial[i][f][slice][thread] = sums[i][f];
      else tiles[i].write(args, {tokens.first, tokens.count}, f, sums[i][f].values);
  if constexpr (kSplit > 1) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      for (int f = slice; f < kFragments; f += kSplit)
        tiles[i].template write_sum<kSplit>(args, {tokens.first, tokens.count}, f,
                                            &partial[i][f][0][thread], kThreads);
  }
}

}  // namespace quantkit
