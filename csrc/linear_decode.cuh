// The fused matmul for a few tokens, where only reading the weights should cost time.
//
// A block owns 16 * kTiles channels and up to kTokens tokens. Its warps take turns along K, and add
// their sums through shared memory in a fixed order. Nothing else passes through shared memory: in
// each round lane 4g + t loads chunk t of channels g and g + 8, and the same inputs of token g.
// Both operands then have the same order along K, which is all that mma asks.
#pragma once

#include "linear.cuh"

namespace quantkit {

// One lane's share of a round, for one channel.
template <class T, class W> struct DecodeChunk {
  Vec<u32, 4> words;
  typename W::Scale scale;
  u32 zero;

  // Past the end of N or K this loads something valid, which is dropped or multiplied by zero.
  __device__ void fetch(const W& weight, int n, int k) {
    n = W::kN % 64 ? min(n, W::kN - 1) : n;
    k = W::kK % (4 * W::kChunkInputs) ? min(k, W::kK - 1) : k;
    words = load_once(weight.chunk(n, k));
    if constexpr (W::kGroup) scale = weight.scale(n, W::group_of(k));
    zero = weight.zero(n, W::group_of(k));
  }

  __device__ Scaling<T, W> scaling() const {
    return Scaling<T, W>::of(scale, scale, zero * 0x00010001);
  }
};

// kDepth rounds are in flight in each warp. kPrefetchLines of each row are requested while the
// previous kernel still runs.
template <class T, class W, Activation kActivation, int kTokens, int kTiles, int kWarps, int kDepth,
          int kPrefetchLines, int kBlocks>
__global__ void __launch_bounds__(32 * kWarps, kBlocks) linear_decode(const LinearArgs<T, W> args) {
  constexpr int kChannels = 16 * kTiles, kTokenTiles = ceil_div(kTokens, 8);
  // With very few tokens, the columns of operand B hold the chunk's 8-input pieces instead: column
  // g has piece g % kPieces of token g / kPieces. Each piece then has sums of its own, of which only
  // its columns count. That takes one load where there were kPieces.
  constexpr int kPieces = kTokens < 8 ? W::kChunkPairs : 1, kLoads = W::kChunkPairs / kPieces;
  constexpr int kRoundInputs = 4 * W::kChunkInputs, kRounds = ceil_div(W::kK, kRoundInputs);
  constexpr int kTurns = ceil_div(kRounds, kWarps);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int first_channel = blockIdx.x * kChannels;

  if (kPrefetchLines && warp == 0)
    args.weight.prefetch_tile(first_channel, kChannels, 0, kPrefetchLines, lane);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const auto has_turn = [&](int turn) {
    return turn < kRounds / kWarps || (turn < kTurns && warp < kRounds % kWarps);
  };
  const auto first_input = [&](int turn) {
    return turn * kWarps * kRoundInputs + threadIdx.x / 32 * kRoundInputs + t * W::kChunkInputs;
  };
  DecodeChunk<T, W> chunks[kDepth][2 * kTiles];
  Vec<u32, 4> inputs[kDepth][kTokenTiles][kLoads];
  const auto fetch = [&](int slot, int turn) {
    if (!has_turn(turn)) return;
    const int k = first_input(turn);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) chunks[slot][i].fetch(args.weight, first_channel + 8 * i + g, k);
#pragma unroll
    for (int m = 0; m < kTokenTiles; ++m)
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        // A token past the end repeats the last one, whose load the warp makes anyway.
        const int piece = k + 8 * (j + g % kPieces);
        const T* source = args.x + min(8 * m + g / kPieces, args.tokens - 1) * args.x_stride + piece;
        const bool inside = W::kK % kRoundInputs == 0 || piece < W::kK;
        inputs[slot][m][j] = inside ? load<4>(reinterpret_cast<const u32*>(source)) : Vec<u32, 4>{};
      }
  };
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) fetch(slot, slot);
  const Epilogue<T, W, kActivation> epilogue(args, first_channel + threadIdx.x % kChannels);

  float sums[kTiles][kTokenTiles][kPieces][4] = {};
#pragma unroll(kTurns <= 8 ? 8 : 1)
  for (int first_turn = 0; first_turn < kTurns; first_turn += kDepth) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const int turn = first_turn + slot;
      if (!has_turn(turn)) break;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto &upper = chunks[slot][2 * tile], &lower = chunks[slot][2 * tile + 1];
        const auto upper_scaling = upper.scaling(), lower_scaling = lower.scaling();
#pragma unroll
        for (int step = 0; step < 2 * W::kChunkPairs; ++step) {
          const int j = step / 2, word = step % 2 * 2;
          const Vec<u32, 4> a = {upper_scaling.weights(upper.words[word], j),
                                 lower_scaling.weights(lower.words[word], j),
                                 upper_scaling.weights(upper.words[word + 1], j),
                                 lower_scaling.weights(lower.words[word + 1], j)};
#pragma unroll
          for (int m = 0; m < kTokenTiles; ++m)
            mma<T>(sums[tile][m][j % kPieces], a, inputs[slot][m][j / kPieces][word], inputs[slot][m][j / kPieces][word + 1]);
        }
      }
      fetch(slot, turn + kDepth);
    }
  }

  __shared__ float partial[kWarps][8 * kTokenTiles / kPieces][kChannels + 4];  // the padding spreads the banks
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
    for (int m = 0; m < kTokenTiles; ++m)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float sum = sums[tile][m][i % 2 % kPieces][i];
        if constexpr (kPieces == 4) sum = t % 2 ? sums[tile][m][2 + i % 2][i] : sum;
        if constexpr (kPieces > 1) {
          if (i % 2) continue;
          sum += kPieces == 4 && t % 2 ? sums[tile][m][kPieces - 1][i + 1] : sums[tile][m][1][i + 1];
          if constexpr (kPieces == 4) sum += __shfl_xor_sync(kWholeWarp, sum, 1);
          if (2 * t % kPieces) continue;
        }
        partial[warp][(8 * m + 2 * t + i % 2) / kPieces][16 * tile + g + i / 2 * 8] = sum;
      }
  __syncthreads();

  static_assert(32 * kWarps % kChannels == 0);
  const int channel = threadIdx.x % kChannels;
  if (first_channel + channel >= W::kN) return;
  for (int token = threadIdx.x / kChannels; token < args.tokens; token += 32 * kWarps / kChannels) {
    float sum = 0.f;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += partial[w][token][channel];
    args.y[i64(token) * W::kN + first_channel + channel] = T(epilogue(sum));
  }
}

}  // namespace quantkit
