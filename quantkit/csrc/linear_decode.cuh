// The fused matmul for a few tokens, where only reading the weights should cost time.
//
// A block owns 16 * kTiles channels and up to kTokens tokens. Its warps take turns along K, and add
// their sums through shared memory in a fixed order. Nothing else passes through shared memory: in
// each round lane 4g + t loads chunk t of channels g and g + 8, and the same inputs of token g.
// Both operands then have the same order along K, which is all that mma asks.
#pragma once

#include "linear.cuh"

namespace quantkit {

// One lane's share of a round: the same chunk of two channels.
template <class T, class W> struct DecodeChunks {
  static constexpr int kGroups = W::kGroup ? ceil_div(W::kChunkInputs, W::kGroup) : 1;
  PlaneWords<W::kLowWords, 4> low[2];
  PlaneWords<W::kHighWords, 4> high[2];
  typename W::Scales scales[2];
  u32 zeros[2];

  // The chunks that lie k inputs past these two cursors, which are at input `first_k`.
  __device__ void fetch(const Cursor<W> (&channels)[2], int first_k, int k) {
    const int group = W::group_of(k), left = W::kGroups - W::group_of(first_k + k);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const W& weight = channels[i].weight;
      low[i] = {load_once<W::kLowWords>(channels[i].low(0, k))};
      if constexpr (W::kHighWords > 0) high[i] = {load_once<W::kHighWords>(channels[i].high(0, k))};
      if constexpr (W::kGroup) scales[i] = weight.template scales_from<kGroups>(0, group, left);
      zeros[i] = weight.zero(0, group);
    }
  }

  // Operand A from pair j of words `word` and `word + 1`.
  __device__ Vec<u32, 4> fragment(int word, int j) const {
    const int group = j * kGroups / W::kChunkPairs;
    const auto scaling = Scaling<T, W>::of(scales[0], scales[1], zeros[0] | zeros[1] << 16, group);
    Vec<u32, 4> a;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int t = word + i / 2;
      a[i] = scaling.operands(i % 2, W::Format::word(low[i % 2][t], high[i % 2][t], t), j);
    }
    return a;
  }
};

// Leaves a warp's sums for 16 channels in partial[token][channel]. Of the sums of piece j, only the
// columns that hold piece j count.
template <int kPieces, int kStride>
__device__ void store_partial(const float (&sums)[kPieces][4], float (*partial)[kStride],
                              int channel) {
  const int t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (kPieces == 1) {
      partial[2 * t][channel + 4 * i] = sums[0][i];
      partial[2 * t + 1][channel + 4 * i] = sums[0][i + 1];
    } else {
      partial[t][channel + 4 * i] = sums[0][i] + sums[1][i + 1];
    }
  }
}

// kDepth rounds are in flight in each warp. kPrefetchLines of each row are requested while the
// previous kernel still runs. With a gate, a tile takes 8 gate channels and their 8 partners. With
// routes, each row of blocks serves one row of y, through that row's expert.
template <class P, int kTokens, int kTiles, int kWarps, int kDepth, int kPrefetchLines, int kBlocks>
__global__ void __launch_bounds__(32 * kWarps, kBlocks) linear_decode(const typename P::Args args) {
  using T = typename P::T;
  using W = typename P::W;
  constexpr bool kGated = P::kGated, kHalves = P::kGate == Gate::halves;
  constexpr int kChannels = 16 * kTiles, kOutputs = P::kOutputs;
  constexpr int kBlockOutputs = kGated ? kChannels / 2 : kChannels;
  constexpr int kSpread = P::kGate == Gate::interleaved ? 2 : 1;  // from an output to its channel
  constexpr int kPartner = kHalves ? kOutputs : kGated ? 1 : 8;   // from row g to row g + 8
  // With 4 tokens and not 8, the spare columns of operand B hold more of the chunk's 8-input
  // pieces: column g has piece g % kPieces of token g / kPieces. Each piece then has sums of its
  // own. That takes one load where there were kPieces.
  constexpr int kPieces = 8 / kTokens, kLoads = W::kChunkPairs / kPieces;
  constexpr int kRoundInputs = 4 * W::kChunkInputs, kRounds = ceil_div(W::kK, kRoundInputs);
  constexpr int kIterations = ceil_div(kRounds, kWarps);
  static_assert(kIterations == 1 || kWarps * kRoundInputs % 128 == 0);  // whole groups
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int first_output = blockIdx.x * kBlockOutputs;

  const int row_of_y = P::kRouted ? blockIdx.y : 0, tokens = P::kRouted ? 1 : args.tokens;
  const bool waits_first = P::kRouted && !args.routes.ids_are_old;
  if (waits_first) wait_for_previous_kernel();
  const i64 expert = P::kRouted ? args.routes.ids[row_of_y] : 0;
  const bool is_absent = P::kRouted && (expert < 0 || expert >= args.routes.experts);
  const W weight = args.weight.expert(is_absent ? 0 : expert);
  if (warp == 0 && !waits_first && !is_absent) {
    weight.prefetch_tile(kSpread * first_output, kSpread * kBlockOutputs, 0, kPrefetchLines, lane);
    if (kHalves)
      weight.prefetch_tile(kOutputs + first_output, kBlockOutputs, 0, kPrefetchLines, lane);
  }

  // Addresses are worked out here, once, so that each load adds only a constant. Past the end of N
  // or K a lane loads something valid, which is dropped or multiplied by zero.
  const int first_k = warp * kRoundInputs + t * W::kChunkInputs, n = kSpread * (first_output + g);
  constexpr int kLastChunk = (W::kK - 1) / W::kChunkInputs * W::kChunkInputs;
  const int valid_k = W::kK < kWarps * kRoundInputs ? min(first_k, kLastChunk) : first_k;
  const auto start = Cursor<W>::of(weight);
  const auto origin = start.from(W::kN % 64 ? min(n, W::kN - 1) : n, valid_k);
  Cursor<W> channels[kTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int offset = kSpread * kBlockOutputs / kTiles * (i / 2) + i % 2 * kPartner;
    channels[i / 2][i % 2] =
        W::kN % 64 ? start.from(min(n + offset, W::kN - 1), valid_k) : origin.from(offset, 0);
  }
  // A token past the end repeats the last one, whose load the warp makes anyway.
  const int row_of_x = P::kRouted ? row_of_y / args.routes.copies : min(g / kPieces, tokens - 1);
  const int first_piece = first_k + 8 * (g % kPieces);
  const T* const x = args.x + row_of_x * args.x_stride + first_piece;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (is_absent) return;

  const auto has_iteration = [&](int iteration) {
    return iteration < kRounds / kWarps || (iteration < kIterations && warp < kRounds % kWarps);
  };
  DecodeChunks<T, W> chunks[kDepth][kTiles];
  Vec<u32, 4> inputs[kDepth][kLoads];
  const auto fetch = [&](int slot, int iteration) {
    if (!has_iteration(iteration)) return;
    constexpr bool kWholeRounds = W::kK % kRoundInputs == 0;
    const int k = iteration * kWarps * kRoundInputs;
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      chunks[slot][i].fetch(channels[i], valid_k, kWholeRounds || first_k + k < W::kK ? k : 0);
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int piece = k + 8 * j * kPieces;
      const bool inside = kWholeRounds || first_piece + piece < W::kK;
      inputs[slot][j] = inside ? load<4>(reinterpret_cast<const u32*>(x + piece)) : Vec<u32, 4>{};
    }
  };
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) fetch(slot, slot);
  const int output = threadIdx.x % kBlockOutputs;
  const typename P::Affine affine(args, expert, kSpread * (first_output + output));
  const typename P::Affine up_affine(args, expert, kSpread * (first_output + output) + kPartner);

  float sums[kTiles][kPieces][4] = {};
#pragma unroll(kIterations <= 8 ? 8 : 1)
  for (int first_iteration = 0; first_iteration < kIterations; first_iteration += kDepth) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const int iteration = first_iteration + slot;
      if (!has_iteration(iteration)) break;
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
#pragma unroll
        for (int step = 0; step < 2 * W::kChunkPairs; ++step) {
          const int j = step / 2, word = step % 2 * 2;
          const Vec<u32, 4>& b = inputs[slot][j / kPieces];
          mma<T>(sums[i][j % kPieces], chunks[slot][i].fragment(word, j), b[word], b[word + 1]);
        }
      fetch(slot, iteration + kDepth);
    }
  }

  __shared__ float partial[kWarps][kTokens][kChannels + 4];  // the padding spreads the banks
#pragma unroll
  for (int i = 0; i < kTiles; ++i) store_partial(sums[i], partial[warp], 16 * i + g);
  __syncthreads();

  static_assert(32 * kWarps % kBlockOutputs == 0);
  if (first_output + output >= kOutputs) return;
#pragma unroll 1
  for (int token = threadIdx.x / kBlockOutputs; token < tokens;
       token += 32 * kWarps / kBlockOutputs) {
    const auto total = [&](int row) {
      float sum = 0.f;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += partial[w][token][row];
      return sum;
    };
    const int row = kGated ? output / 8 * 16 + output % 8 : output;
    const float y = kGated ? P::gated(args, affine(total(row)), up_affine(total(row + 8)))
                           : P::activated(affine(total(row)));
    args.y[i64(row_of_y + token) * P::kYStride + first_output + output] = T(y);
  }
}

}  // namespace quantkit
