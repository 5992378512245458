// The fused matmul on Hopper (sm_90a), from small batches to prefill.
//
// One producer thread fills a ring of stages through the copy engine. kConsumers warpgroups each
// own 64 * kTiles channels: they dequantize a line in registers while wgmma multiplies the line
// before it by the tokens in shared memory. Blocks walk over the output tiles, so the producer
// loads the next tile while the consumers write the last.
//
// Where there are too few tiles for the card, a cluster of kSplit blocks shares one and cuts K.
// Their sums meet in each other's shared memory: there is no scratch memory, and the order of the
// additions is fixed.
#pragma once

#include "hopper.cuh"
#include "linear_tile.cuh"
#include "wgmma.cuh"

namespace quantkit {

template <class T, class W> struct HopperArgs {
  TensorMap x_map;       // [M, K] in boxes of kTokens x 64
  TensorMap weight_map;  // rows of lines, in boxes of one line for each of the block's channels
  LinearArgs<T, W> linear;
};

template <class T, class W, Activation kActivation, int kTokens, int kConsumers, int kTiles,
          int kStageLines, int kStages, int kSplit, int kMulticast, int kPrefetchLines, int kBlocks, int kBandTokens>
class HopperBlock {
 public:
  using Args = HopperArgs<T, W>;
  static constexpr int kConsumerThreads = 128 * kConsumers, kConsumerWarps = 4 * kConsumers;
  // Large tiles need the producer's registers, and only a whole warpgroup can give them up.
  static constexpr bool kMovesRegisters = kBlocks == 1 && kConsumers > 1 && kTiles * (kTokens / 2 + 40) > 96;
  static constexpr int kThreads = kConsumerThreads + (kMovesRegisters ? 128 : 32);
  static constexpr int kMinBlocks = kBlocks;

  __device__ static void run(const Args& args) {
    extern __shared__ __align__(1024) u8 shared[];  // the swizzle repeats every 1024 bytes
    const HopperBlock block(args, shared);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // tells ptxas that it is uniform
    if (warp == kConsumerWarps) block.prepare();
    if constexpr (kCluster > 1) sync_cluster();
    __syncthreads();
    if (warp == kConsumerWarps) block.prefetch_first_tile();
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) shrink_registers<kConsumers == 2 ? 40 : 32>();
      if (threadIdx.x == kConsumerThreads) block.produce();
      __syncwarp();
      if constexpr (kCluster > 1) sync_cluster();
    } else {
      if constexpr (kMovesRegisters) grow_registers<kConsumers == 2 ? 232 : kConsumers == 3 ? 160 : 112>();
      block.consume(warp);
      if constexpr (kMulticast > 1) sync_cluster();
    }
  }

 private:
  using Tile = ChannelTile<T, W, kActivation>;
  static constexpr int kCluster = kSplit * kMulticast;
  static constexpr int kChannels = 64 * kConsumers * kTiles, kFragments = kTokens / 8;
  static constexpr int kChannelTiles = ceil_div(W::kN, kChannels * kMulticast);
  static constexpr int kTokenBytes = kTokens * 128;
  static constexpr int kLineBytes = kTokenBytes + kChannels / W::kLineChannels * 128;
  static constexpr int kStageBytes = kStageLines * kLineBytes;
  // K advances by an even number of lines, since groups span two and fragments alternate registers.
  static constexpr int kStepLines = kStageLines < 2 ? 2 : kStageLines;
  static constexpr int kSteps = ceil_div(W::kLines, kStepLines);
  // The stages' memory later takes in the sums that this block adds up.
  static constexpr int kOwnedFragments = ceil_div(kFragments, kSplit);
  static constexpr int kInboxBytes = kSplit > 1 ? kTiles * kOwnedFragments * kSplit * kConsumerThreads * 16 : 0;
  static constexpr int kBufferBytes = kStages * kStageBytes > kInboxBytes ? kStages * kStageBytes : kInboxBytes;

  struct Ring {
    u32 stage = 0, parity = 0;
    __device__ void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
  };

  struct Corner {
    int token, channel;
  };

  __device__ HopperBlock(const Args& args, u8* shared)
      : args_(args),
        shared_(shared),
        rank_(blockIdx.x % kCluster),
        first_step_(kSplit > 1 ? kSteps * rank_ / kSplit : 0),
        end_step_(kSplit > 1 ? kSteps * (rank_ + 1) / kSplit : kSteps),
        token_tiles_(ceil_div(args.linear.tokens, kTokens)) {}

  __device__ u32 stage_address(u32 stage) const { return shared_address(shared_) + stage * kStageBytes; }
  __device__ u32 full(u32 stage) const { return shared_address(shared_) + kBufferBytes + 8 * stage; }
  __device__ u32 empty(u32 stage) const { return full(kStages + stage); }
  __device__ u32 inbox_full(u32 warp) const { return full(2 * kStages + warp); }

  // Tiles go band by band of tokens: a band stays in L2 while the weights stream past it.
  __device__ Corner corner(u32 tile) const {
    constexpr u32 kBand = ceil_div(kBandTokens, kTokens);
    const u32 first = tile / (kBand * kChannelTiles) * kBand, within = tile % (kBand * kChannelTiles);
    const u32 height = min(kBand, token_tiles_ - first);
    return {int(first + within % height) * kTokens, int(within / height * kMulticast + rank_ % kMulticast) * kChannels};
  }

  template <class Visit> __device__ void for_each_tile(Visit visit) const {
    if constexpr (kSplit > 1) visit(corner(blockIdx.x / kSplit));
    else
      for (u32 tile = blockIdx.x / kCluster; tile < token_tiles_ * kChannelTiles; tile += gridDim.x / kCluster)
        visit(corner(tile));
  }

  // What one warp can do while the previous kernel still runs.
  __device__ void prepare() const {
    const int lane = threadIdx.x % 32;
    if (lane == 0) prefetch_map(args_.x_map), prefetch_map(args_.weight_map);
    if (lane < kStages) init_barrier(full(lane), 1), init_barrier(empty(lane), kConsumerWarps * kMulticast);
    if (kSplit > 1 && lane < kConsumerWarps) init_barrier(inbox_full(lane), 1);
    publish_barriers();
  }

  __device__ void prefetch_first_tile() const {
    const int lane = threadIdx.x % 32;
    const Corner first = corner(blockIdx.x / kCluster);
    const int lines = min(kPrefetchLines, (end_step_ - first_step_) * kStepLines);
    if (first.token == 0)
      args_.linear.weight.prefetch_tile(first.channel, kChannels, first_step_ * kStepLines, lines, lane);
  }

  __device__ void produce() const {
    Ring ring;
    for_each_tile([&](Corner tile) {
#pragma unroll 1
      for (int line = first_step_ * kStepLines; line < end_step_ * kStepLines; line += kStageLines) {
        wait_for_phase(empty(ring.stage), ring.parity ^ 1);
        const u32 barrier = full(ring.stage);
        arrive_expecting(barrier, kStageBytes);
#pragma unroll
        for (int i = 0; i < kStageLines; ++i) {
          const u32 target = stage_address(ring.stage) + i * kLineBytes;
          copy_box(target + kTokenBytes, args_.weight_map, 128 * (line + i), tile.channel / W::kLineChannels, barrier);
          if constexpr (kMulticast > 1)
            multicast_box(target + rank_ * (kTokenBytes / kMulticast), args_.x_map, 64 * (line + i),
                          tile.token + rank_ * (kTokens / kMulticast), barrier, (1 << kMulticast) - 1);
          else copy_box(target, args_.x_map, 64 * (line + i), tile.token, barrier);
        }
        ring.advance();
      }
    });
  }

  __device__ void release(u32 stage) const {
    const u32 lane = threadIdx.x % 32;
    if constexpr (kMulticast > 1) {
      if (lane < kMulticast) arrive_in_block(empty(stage), lane);
    } else if (lane == 0) arrive(empty(stage));
  }

  __device__ void consume(int warp) const {
    Ring ring;
    for_each_tile([&](Corner corner) {
      Tile tiles[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        tiles[i].start(args_.linear, corner.channel + 16 * (warp * kTiles + i), first_step_ * kStepLines);
      float sums[kTiles][4 * kFragments] = {};
      multiply(warp, ring, tiles, sums);
      if constexpr (kSplit > 1) {
        exchange_and_write(warp, corner.token, tiles, sums);
      } else {
#pragma unroll
        for (int f = 0; f < kFragments; ++f)
#pragma unroll
          for (int i = 0; i < kTiles; ++i) tiles[i].write(args_.linear, corner.token, f, sums[i] + 4 * f);
      }
    });
  }

  __device__ void multiply(int warp, Ring& ring, Tile (&tiles)[kTiles], float (&sums)[kTiles][4 * kFragments]) const {
    const auto pin_sums = [&] {
#pragma unroll
      for (int i = 0; i < kTiles * 4 * kFragments; ++i) pin(sums[i / (4 * kFragments)][i % (4 * kFragments)]);
    };
    pin_sums();
    u32 previous_stage = 0;
#pragma unroll 1
    for (int step = first_step_; step < end_step_; ++step) {
#pragma unroll
      for (int line = 0; line < kStepLines; ++line) {
        const bool opens_stage = line % kStageLines == 0;
        if (opens_stage) wait_for_phase(full(ring.stage), ring.parity);
        const u32 tokens = stage_address(ring.stage) + line % kStageLines * kLineBytes;
        Vec<u32, 4> a[kTiles][4];
#pragma unroll
        for (int i = 0; i < kTiles; ++i)
          tiles[i].dequantize(args_.linear.weight, tokens + kTokenBytes, 16 * (warp * kTiles + i), line % 2, a[i]);
#ifdef SYNC
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
          for (int f = 0; f < kFragments; ++f) {
            const auto b = load_matrices(tokens + swizzled_offset(8 * f + threadIdx.x % 8, 4 * half + threadIdx.x % 32 / 8));
#pragma unroll
            for (int i = 0; i < 2 * kTiles; ++i)
              mma<T>(sums[i / 2] + 4 * f, a[i / 2][2 * half + i % 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
          }
        if ((line + 1) % kStageLines == 0) { __syncwarp(); release(ring.stage), ring.advance(); }
        continue;
#endif
#pragma unroll
        for (int i = 0; i < 16 * kTiles; ++i) pin(a[i / 16][i / 4 % 4][i % 4]);
        wgmma_fence();
        const u64 b = operand_descriptor(tokens);
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int i = 0; i < kTiles; ++i) wgmma<T, kTokens>(sums[i], a[i][k], b + 2 * k);
        wgmma_commit();
        wgmma_wait<1>();  // the line before this one is done, and with it perhaps its stage
        if (opens_stage && (line > 0 || step > first_step_)) release(previous_stage);
        if ((line + 1) % kStageLines == 0) previous_stage = ring.stage, ring.advance();
      }
    }
    wgmma_wait<0>();
    pin_sums();
#ifndef SYNC
    if constexpr (kSplit == 1) release(previous_stage);
#endif
  }

  // Fragment f of warp w goes to block (f + w) % kSplit, whose warp w adds it up and writes it.
  __device__ void exchange_and_write(int warp, int first_token, const Tile (&tiles)[kTiles],
                                     const float (&sums)[kTiles][4 * kFragments]) const {
    auto* inbox = reinterpret_cast<Vec<f32, 4>(*)[kOwnedFragments][kSplit][kConsumerThreads]>(shared_);
    const int first_owned = (rank_ + kSplit - warp % kSplit) % kSplit;
    if (threadIdx.x % 32 == 0)
      arrive_expecting(inbox_full(warp), ceil_div(kFragments - first_owned, kSplit) * kTiles * kSplit * 32 * 16);
    sync_cluster();  // every block is done with its stages
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        send_to_block(shared_address(&inbox[i][f / kSplit][rank_][threadIdx.x]), sums[i] + 4 * f,
                      inbox_full(warp), u32(f + warp) % kSplit);
    wait_for_phase(inbox_full(warp), 0);
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
#pragma unroll
      for (int owned = 0; owned < kOwnedFragments; ++owned) {
        const int f = first_owned + owned * kSplit;
        if (f < kFragments)
          tiles[i].template write_sum<kSplit>(args_.linear, first_token, f, &inbox[i][owned][0][threadIdx.x],
                                              kConsumerThreads);
      }
  }

  const Args& args_;
  u8* const shared_;
  const int rank_, first_step_, end_step_;
  const u32 token_tiles_;
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kMinBlocks)
    linear_hopper(const __grid_constant__ typename Block::Args args) {
  Block::run(args);
}

}  // namespace quantkit
