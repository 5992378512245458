// What a mixture of experts needs around its two matmuls, which are those of linear_*.cuh.
//
// A pair is one token with one of its experts. An id that names no expert makes no pair.
#pragma once

#include "linear.cuh"

namespace quantkit {

constexpr int kSortThreads = 1024;

template <class Id> struct SortArgs {
  const Id* ids;
  int* places;  // [pairs]: the row of each in expert order, or -1
  ExpertTile* tiles;
  int* tile_count;
  int pairs, tile_tokens;
};

// One block counts the pairs of each expert, and cuts its rows into tiles. Their order within an
// expert varies from run to run, but no row's result depends on its place.
template <class Id, int kExperts>
__global__ void __launch_bounds__(kSortThreads) sort_by_expert(const SortArgs<Id> args) {
  static_assert(kExperts <= kSortThreads);
  __shared__ int counts[kExperts];
  __shared__ int2 warp_totals[kSortThreads / 32];
  const int expert = threadIdx.x, lane = threadIdx.x % 32;
  const auto for_each_pair = [&](auto visit) {
#pragma unroll 4
    for (int pair = threadIdx.x; pair < args.pairs; pair += kSortThreads) {
      const Id id = args.ids[pair];
      visit(pair, id >= 0 && id < kExperts ? int(id) : -1);
    }
  };
  let_next_kernel_start();
  if (expert < kExperts) counts[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  for_each_pair([&](int, int id) {
    if (id >= 0) atomicAdd(counts + id, 1);
  });
  __syncthreads();

  // A running sum of rows in x, and of tiles in y.
  const int rows = expert < kExperts ? counts[expert] : 0, tiles = ceil_div(rows, args.tile_tokens);
  int2 end = {rows, tiles};
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kWholeWarp, end.x, distance);
    const int y = __shfl_up_sync(kWholeWarp, end.y, distance);
    if (lane >= distance) end.x += x, end.y += y;
  }
  if (lane == 31) warp_totals[expert / 32] = end;
  __syncthreads();
  if (expert < kExperts) {
    for (int warp = 0; warp < expert / 32; ++warp)
      end.x += warp_totals[warp].x, end.y += warp_totals[warp].y;
    counts[expert] = end.x - rows;
    for (int tile = 0, done = 0; tile < tiles; ++tile, done += args.tile_tokens)
      args.tiles[end.y - tiles + tile] = {expert, end.x - rows + done,
                                          min(args.tile_tokens, rows - done)};
    if (expert == kExperts - 1) *args.tile_count = end.y;
  }
  __syncthreads();
  for_each_pair(
      [&](int pair, int id) { args.places[pair] = id < 0 ? -1 : atomicAdd(counts + id, 1); });
}

struct ScatterArgs {
  const uint4* x;
  const int* places;
  uint4* sorted;
  i64 x_stride, rows;  // the stride counts vectors
};

// Copies each row of x, of kVectors 16-byte vectors, to the places of its kCopies pairs.
template <int kVectors, int kCopies>
__global__ void __launch_bounds__(256) scatter_rows(const ScatterArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 thread = blockIdx.x * 256ull + threadIdx.x, row = thread / kVectors;
  if (row >= args.rows) return;
  const uint4 vector = args.x[row * args.x_stride + thread % kVectors];
  int places[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) places[i] = args.places[row * kCopies + i];
#pragma unroll
  for (int i = 0; i < kCopies; ++i)
    if (places[i] >= 0) args.sorted[i64(places[i]) * kVectors + thread % kVectors] = vector;
}

template <class T, class Id, class Share> struct CombineArgs {
  const T* results;
  const Id* ids;
  const int* places;    // null where row p of the results is pair p's
  const Share* shares;  // the routing weights; null for ones
  T* y;
  i64 tokens, experts;
};

// y[token] = the sum of its kTopK results times their shares, in fp32 and in the order given.
template <class T, class Id, class Share, int kWidth, int kCount, int kTopK>
__global__ void __launch_bounds__(128) combine_experts(const CombineArgs<T, Id, Share> args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 thread = blockIdx.x * 128ull + threadIdx.x, token = thread / (kWidth / kCount);
  if (token >= args.tokens) return;
  const int column = thread % (kWidth / kCount) * kCount;
  Vec<f32, kCount> sum = {};
#pragma unroll(kTopK <= 16 ? kTopK : 8)
  for (int i = 0; i < kTopK; ++i) {
    const i64 pair = token * kTopK + i, id = args.ids[pair];
    const i64 row = args.places ? max(args.places[pair], 0) : pair;
    const auto result = load<kCount>(args.results + row * kWidth + column);
    const float share = args.shares ? float(args.shares[pair]) : 1.f;
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      sum[j] += id >= 0 && id < args.experts ? share * float(result[j]) : 0.f;
  }
  store(args.y + token * kWidth + column, convert<T>(sum));
}

}  // namespace quantkit
