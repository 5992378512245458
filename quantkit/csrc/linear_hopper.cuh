// The fused matmul on Hopper (sm_90a), from small batches to prefill.
//
// One producer warp fills a ring of stages through TMA. Each consumer warpgroup owns
// 64 channels: it dequantizes a line in registers while wgmma multiplies the line before it by the
// tokens in shared memory. Blocks walk over the output tiles, so the producer loads the next tile
// while the consumers write the last.
//
// Where there are too few tiles for the GPU, K is cut into parts: kSlices within a block, times
// the kSplit blocks of a cluster. Their sums meet in each other's shared memory, so there is no
// scratch memory, and the order of the additions is fixed.
#pragma once

#include "fp8.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

namespace quantkit {

template <class T, class W> struct HopperArgs {
  TensorMap x_map;       // [M, K] in boxes of one tile's tokens x 128 bytes
  TensorMap weight_map;  // rows of lines, in boxes of one line for each of the block's channels
  LinearArgs<T, W> linear;
};

template <class P, int kTokens, int kChannels, int kSlices, int kSplit, int kStageLines,
          int kStages, int kBlocks, bool kOwnInbox>
class HopperBlock {
  using T = typename P::T;
  using W = typename P::W;
  static_assert(!P::kRouted || kSlices * kSplit == 1);

 public:
  using Args = HopperArgs<T, W>;
  static constexpr int kSliceWarps = kChannels / 16, kConsumerWarps = kSlices * kSliceWarps;
  static constexpr int kConsumerThreads = 32 * kConsumerWarps, kConsumers = kConsumerWarps / 4;
  // Large tiles need the producer's registers, and only a whole warpgroup can give them up.
  static constexpr bool kMovesRegisters = kConsumers > 1 && kTokens >= 128;
  static constexpr int kThreads = kConsumerThreads + (kMovesRegisters ? 128 : 32);
  static constexpr int kMinBlocks = kBlocks;

  __device__ static void run(const Args& args) {
    extern __shared__ __align__(1024) u8 shared[];  // the swizzle repeats every 1024 bytes
    const HopperBlock block(args, shared);
    // The shuffle tells ptxas that this is the same in every lane.
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    if (warp == kConsumerWarps && elect_one()) block.prepare();
    if constexpr (kSplit > 1) sync_cluster();
    __syncthreads();
    if (!P::kRouted && W::kGroup && warp == kConsumerWarps) block.prefetch_first_tile();
    wait_for_previous_kernel();

    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) shrink_registers<kConsumers == 2 ? 40 : 32>();
      if (warp == kConsumerWarps) block.produce();
      if constexpr (kSplit > 1 && !kOwnInbox) sync_cluster();
    } else {
      if constexpr (kMovesRegisters) grow_registers<kConsumers == 2 ? 232 : 160>();
      block.consume(warp % kSliceWarps, warp / kSliceWarps);
    }
  }

 private:
  using Tile = ChannelTile<P, kChannels>;
  static constexpr int kFragments = kTokens / 8, kChannelTiles = ceil_div(W::kN, kChannels);
  static constexpr int kHalfRows = kChannels / 2 / W::kLineChannels;
  static constexpr int kBoxRows = P::kGate == Gate::halves ? kHalfRows : 2 * kHalfRows;
  // A panel is a box of x, and after it the lines of weights that have its inputs.
  static constexpr int kPanelLines = P::kFp8 ? 2 : 1, kPanels = kStageLines / kPanelLines;
  static constexpr int kTokenBytes = kTokens * 128, kLineBytes = 2 * kHalfRows * W::kLineBytes;
  static constexpr int kCopiedBytes = kTokenBytes + kPanelLines * kLineBytes;
  static constexpr int kPanelBytes = 1024 * ceil_div(kCopiedBytes, 1024);  // for x's swizzle
  static constexpr int kSliceBytes = kPanels * kPanelBytes, kStageBytes = kSlices * kSliceBytes;
  // K advances by an even number of lines, since groups span two and fragments alternate registers.
  // The last part may run past the end of K, where x arrives as zeros.
  static constexpr int kStepLines = kStageLines < 2 ? 2 : kStageLines, kParts = kSplit * kSlices;
  static constexpr int kSteps = ceil_div(W::kLines, kStepLines * kParts);
  static constexpr int kPartLines = kSteps * kStepLines;
  // The next kernel may start once this line of the last tile is on its way. Any earlier, and its
  // prefetches hold up our copies; much later, and it is not ready in time.
  static constexpr int kHandoverLine = kPartLines > 16 ? kPartLines - 16 : 0;
  // The inbox takes in the sums that this block adds up. It reuses the stages' memory, unless
  // kOwnInbox spends some more to save a barrier.
  static constexpr int kOwnedFragments = ceil_div(kFragments, kParts);
  using Inbox = Vec<f32, 4>[kOwnedFragments][kParts][kConsumerThreads];
  static constexpr int kRingBytes = kStages * kStageBytes;
  static constexpr int kInboxOffset = kOwnInbox ? kRingBytes : 0;
  static constexpr int kInboxEnd = kParts > 1 ? kInboxOffset + sizeof(Inbox) : 0;
  static constexpr int kBufferBytes = kInboxEnd > kRingBytes ? kInboxEnd : kRingBytes;

  struct Ring {
    u32 stage = 0, parity = 0;
    __device__ void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
  };

  struct Corner {
    Tokens tokens;
    int channel, expert;
  };

  __device__ HopperBlock(const Args& args, u8* shared)
      : args_(args),
        shared_(shared),
        first_part_(blockIdx.x % kSplit * kSlices),
        token_tiles_(ceil_div(args.linear.tokens, kTokens)),
        tile_tokens_(P::kRouted ? kTokens : ceil_div(args.linear.tokens, token_tiles_)),
        first_corner_(corner(blockIdx.x / kSplit)) {
    // Their divisions should be done while the previous kernel still runs.
    pin(first_corner_.tokens.first), pin(first_corner_.channel);
  }

  __device__ u32 stage_address(u32 stage) const {
    return shared_address(shared_) + stage * kStageBytes;
  }
  __device__ u32 full(u32 stage) const {
    return shared_address(shared_) + kBufferBytes + 8 * stage;
  }
  __device__ u32 empty(u32 stage) const { return full(kStages + stage); }
  __device__ u32 inbox_full(u32 warp) const { return full(2 * kStages + warp); }

  // Tiles go band by band of 2048 tokens: a band stays in L2 while the weights stream past it.
  // TMA is slow to fill rows past the end of x with zeros. So all tiles take the same
  // number of tokens, the last may overlap its neighbour, and the columns left over hold garbage.
  __device__ Corner corner(u32 tile) const {
    constexpr u32 kBand = ceil_div(2048, kTokens);
    const u32 first = tile / (kBand * kChannelTiles) * kBand;
    const u32 within = tile % (kBand * kChannelTiles);
    const u32 height = min(kBand, token_tiles_ - first);
    const int token =
        min(int(first + within % height) * tile_tokens_, args_.linear.tokens - tile_tokens_);
    return {{token, tile_tokens_}, int(within / height) * kChannels, 0};
  }

  // How many tiles the experts have is known only on the device. Each is looked up a tile early.
  template <class Visit> __device__ void for_each_expert_tile(Visit visit) const {
    const Routes& routes = args_.linear.routes;
    const u32 tiles = *routes.tile_count * kChannelTiles;
    const auto look_up = [&](u32 tile) {
      const ExpertTile rows = tile < tiles ? routes.tiles[tile / kChannelTiles] : ExpertTile{};
      return Corner{{rows.first, rows.count}, int(tile % kChannelTiles) * kChannels, rows.expert};
    };
    Corner next = look_up(blockIdx.x);
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const Corner corner = next;
      next = look_up(tile + gridDim.x);
      visit(corner, tile + gridDim.x >= tiles);
    }
  }

  template <class Visit> __device__ void for_each_tile(Visit visit) const {
    if constexpr (P::kRouted) return for_each_expert_tile(visit);
    Corner next = first_corner_;
    for (u32 tile = blockIdx.x + gridDim.x;; next = corner(tile), tile += gridDim.x) {
      const bool last = kParts > 1 || tile >= token_tiles_ * kChannelTiles;
      visit(next, last);
      if (last) return;
    }
  }

  // What one thread can do while the previous kernel still runs.
  __device__ void prepare() const {
    prefetch_map(args_.x_map), prefetch_map(args_.weight_map);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage)
      init_barrier(full(stage), 1), init_barrier(empty(stage), kConsumerWarps);
#pragma unroll
    for (int warp = 0; warp < (kSplit > 1 ? kConsumerWarps : 0); ++warp)
      init_barrier(inbox_full(warp), 1);
    publish_barriers();
  }

  // The scales gain most: later, their loads would queue behind the stages' copies.
  __device__ void prefetch_first_tile() const {
    constexpr int kLines = kTokens == 16 && kParts > 1 ? 32 / W::kBits : 4;  // by measurement
    const Corner first = first_corner_;
    const W& weight = args_.linear.weight;
    for (int slice = 0; slice < kSlices && first.tokens.first == 0; ++slice)
      weight.prefetch_tile(first.channel, kChannels, (first_part_ + slice) * kPartLines, kLines,
                           threadIdx.x % 32, !W::kByteScales);
    // Scales that are bytes are too many for every part to ask for all of them.
    constexpr int kShare = kChannels / kSplit;
    if (W::kByteScales && first.tokens.first == 0 && threadIdx.x % 32 == 0)
      weight.prefetch_scales(first.channel + blockIdx.x % kSplit * kShare, kShare);
  }

  __device__ void prefetch_scales(Corner tile) const {
    const int half = threadIdx.x % 32, row = Tile::line_row(tile.channel, half * kHalfRows);
    if (half < 2)
      args_.linear.weight.expert(tile.expert)
          .prefetch_scales(row * W::kLineChannels, kChannels / 2);
  }

  __device__ void produce() const {
    Ring ring;
    for_each_tile([&](Corner tile, bool last) {
      if constexpr (P::kRouted || P::kFp8) prefetch_scales(tile);
#pragma unroll 1
      for (int done = 0; done < kPartLines; done += kStageLines) {
        wait_for_phase(empty(ring.stage), ring.parity ^ 1);
        if (elect_one()) fill(ring.stage, tile, done);
        ring.advance();
        if (last && done == kHandoverLine) let_next_kernel_start();
      }
    });
  }

  // `done` lines of each part have gone before.
  __device__ void fill(u32 stage, Corner tile, int done) const {
    const int unused_bytes = kSlices * kPanels * (kTokens - tile_tokens_) * 128;
    arrive_expecting(full(stage), kSlices * kPanels * kCopiedBytes - unused_bytes);
#pragma unroll
    for (int i = 0; i < kSlices * kStageLines; ++i) {
      const int line = (first_part_ + i / kStageLines) * kPartLines + done + i % kStageLines;
      const u32 panel = stage_address(stage) + i / kPanelLines * kPanelBytes;
      const u32 target = panel + kTokenBytes + i % kPanelLines * kLineBytes;
#pragma unroll
      for (int row = 0; row < 2 * kHalfRows; row += kBoxRows)
        stream_box(target + W::kLineBytes * row, args_.weight_map, W::kLineBytes * line,
                   tile.expert * W::kLineRows + Tile::line_row(tile.channel, row), full(stage));
      if (i % kPanelLines == 0)
        copy_box(panel, args_.x_map, 64 * line, tile.tokens.first, full(stage));
    }
  }

  __device__ void release(u32 stage) const {
    if (threadIdx.x % 32 == 0) arrive(empty(stage));
  }

  // `warp` counts within its slice.
  __device__ void consume(int warp, int slice) const {
    Ring ring;
    for_each_tile([&](Corner corner, bool) {
      Tile tile;
      tile.start(args_.linear, corner.expert, corner.channel + 16 * warp,
                 (first_part_ + slice) * kPartLines);
      float sums[4 * kFragments] = {};
      if constexpr (P::kFp8) multiply_fp8(warp, slice, ring, tile, corner.tokens, sums);
      else multiply(warp, slice, ring, tile, sums);
      if constexpr (kParts > 1) {
        exchange_and_write(warp, first_part_ + slice, corner.tokens, tile, sums);
      } else {
#pragma unroll
        for (int f = 0; f < kFragments; ++f)
          tile.write(args_.linear, corner.tokens, f, sums + 4 * f);
      }
    });
  }

  __device__ void multiply(int warp, int slice, Ring& ring, Tile& tile,
                           float (&sums)[4 * kFragments]) const {
    const auto pin_sums = [&] {
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i) pin(sums[i]);
    };
    pin_sums();
    u32 previous_stage = 0;
    const u64 first_b = operand_descriptor(stage_address(0) + slice * kSliceBytes);
    // Scales come four groups at a time, and in a rolled loop each step would spend instructions on
    // that. They cost a tenth of the time at 64 tokens.
#pragma unroll 4
    for (int step = 0; step < kSteps; ++step) {
      typename Tile::Words words[kStageLines];
#pragma unroll
      for (int line = 0; line < kStepLines; ++line) {
        const bool opens_stage = line % kStageLines == 0;
        if (opens_stage) {
          const u32 panels = stage_address(ring.stage) + slice * kSliceBytes;
          wait_for_phase(full(ring.stage), ring.parity);
#pragma unroll
          for (int i = 0; i < kStageLines; ++i)
            words[i] = Tile::load_words(panels + i * kPanelBytes + kTokenBytes, 16 * warp);
        }
        Vec<u32, 4> a[4];
        tile.dequantize(args_.linear.weight, words[line % kStageLines], line % 2, a);
#pragma unroll
        for (int i = 0; i < 16; ++i) pin(a[i / 4][i % 4]);
        wgmma_fence();
        const u64 b =
            first_b + (ring.stage * (kStageBytes / 16) + line % kStageLines * (kPanelBytes / 16));
#pragma unroll
        for (int k = 0; k < 4; ++k) wgmma<T, kTokens>(sums, a[k], b + 2 * k);
        wgmma_commit();
        wgmma_wait<1>();  // the line before this one is done, and with it perhaps its stage
        if (opens_stage && (line > 0 || step > 0)) release(previous_stage);
        if ((line + 1) % kStageLines == 0) previous_stage = ring.stage, ring.advance();
      }
    }
    wgmma_wait<0>();
    pin_sums();
    if constexpr (kParts == 1) release(previous_stage);
  }

  // Each group's sums are scaled as they arrive. Meanwhile, another warpgroup has the tensor cores.
  __device__ void multiply_fp8(int warp, int slice, Ring& ring, Tile& tile, Tokens tokens,
                               float (&sums)[4 * kFragments]) const {
    using Fragments = Fp8Fragments<P, kChannels>;
    using Sums = Fp8Sums<kTokens, 64 * kPartLines>;
    static_assert(kPanels == 1);
    const auto load = [&](Fragments& fragments) {
      wait_for_phase(full(ring.stage), ring.parity);
      fragments.load(tile, args_.linear.weight,
                     stage_address(ring.stage) + slice * kSliceBytes + kTokenBytes, 16 * warp);
    };
    Sums total;
    u32 group_sums[Sums::kPairs] = {};
    const auto multiply_stage = [&](Fragments& fragments, auto meanwhile) {
      const u32 stage = ring.stage;
      const u64 b = operand_descriptor(stage_address(stage) + slice * kSliceBytes);
      ring.advance();
#pragma unroll
      for (int group = 0; group < Fragments::kGroups; ++group) {
        const int k = group * Fragments::kGroupSteps;
        const bool is_last = group == Fragments::kGroups - 1;
        wgmma_fence();
        wgmma_fp8<kTokens, false>(group_sums, fragments.a[k], b + 2 * k);
#pragma unroll
        for (int i = 1; i < Fragments::kGroupSteps; ++i)
          wgmma_fp8<kTokens, true>(group_sums, fragments.a[k + i], b + 2 * (k + i));
        wgmma_commit();
        if (is_last) meanwhile();
        total.set_scales({fragments.scale(group, 0), fragments.scale(group, 1)});
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < Sums::kPairs; ++i) pin(group_sums[i]);
        if (is_last) release(stage);
        total.add(group_sums);
      }
    };
    Fragments even, odd;  // one is made while the tensor cores read the other
    load(even);
#pragma unroll 1
    for (int step = 2; step < kSteps; step += 2) {
      multiply_stage(even, [&] { load(odd); });
      multiply_stage(odd, [&] { load(even); });
    }
    if constexpr (kSteps % 2 == 0) multiply_stage(even, [&] { load(odd); });
    multiply_stage(kSteps % 2 ? even : odd, [] {});
    total.template widen<T>(args_.linear.x_scales + tokens.first, sums);
  }

  // Fragment f of warp w goes to part (f + w) % kParts, whose warp w adds it up and writes it.
  __device__ void exchange_and_write(u32 warp, u32 part, Tokens tokens, const Tile& tile,
                                     const float (&sums)[4 * kFragments]) const {
    Inbox& inbox = *reinterpret_cast<Inbox*>(shared_ + kInboxOffset);
    const u32 lane = threadIdx.x % 32, own_barrier = inbox_full(threadIdx.x / 32);
    const int first_owned = (part + kParts - warp % kParts) % kParts;
    // Only other blocks send. A plain store is quicker within this one.
    const u32 bytes = ceil_div(kFragments - first_owned, kParts) * (kParts - kSlices) * 32 * 16;
    if (kSplit > 1 && lane == 0) arrive_expecting(own_barrier, bytes);
    if constexpr (!kOwnInbox) {  // every part must be done with the stages
      if constexpr (kSplit > 1) sync_cluster();
      else sync_threads<kConsumerThreads>();
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const u32 owner = (f + warp) % kParts, owner_warp = owner % kSlices * kSliceWarps + warp;
      Vec<f32, 4>& slot = inbox[f / kParts][part][32 * owner_warp + lane];
      const Vec<f32, 4> fragment = {sums[4 * f], sums[4 * f + 1], sums[4 * f + 2], sums[4 * f + 3]};
      if (kSplit > 1 && owner / kSlices != part / kSlices)
        send_to_block(shared_address(&slot), fragment, inbox_full(owner_warp), owner / kSlices);
      else slot = fragment;
    }
    if constexpr (kSlices > 1) sync_threads<kConsumerThreads>();
    if constexpr (kSplit > 1) wait_for_phase(own_barrier, 0);
#pragma unroll
    for (int owned = 0; owned < kOwnedFragments; ++owned) {
      const int f = first_owned + owned * kParts;
      if (f < kFragments)
        tile.template write_sum<kParts>(args_.linear, tokens, f, &inbox[owned][0][threadIdx.x],
                                        kConsumerThreads);
    }
  }

  const Args& args_;
  u8* const shared_;
  const int first_part_;
  const u32 token_tiles_;
  const int tile_tokens_;
  Corner first_corner_;
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kMinBlocks)
    linear_hopper(const __grid_constant__ typename Block::Args args) {
  Block::run(args);
}

}  // namespace quantkit
