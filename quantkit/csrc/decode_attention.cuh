// Attention of new tokens to a cache [batch, kv heads, capacity, head size]. Each query is the next
// token of a sequence or, in a chain, all are the next tokens of one sequence.
//
// A block serves up to 8 heads that share a KV head. The live part of the cache is cut among as
// many blocks as its length deserves, and each warp takes tiles of 16 tokens, straight from
// memory to tensor-core fragments. The last block to finish adds up the others' partial results, in
// a fixed order. Scores are held in units of log 2.
#pragma once

#include "rows.cuh"

namespace quantkit {

template <class T, class Mask> struct AttentionArgs {
  void* operands[kMostOperands];  // what `Rows` makes the new query, key and value from
  T* out;                         // [queries, heads, value size]
  const i64* place;               // the cache: keys, values, capacity, and the token in slot 0
  const i64* counts;              // of the cache's tokens, and of the queries that are no padding
  const Mask* mask;               // [queries, tokens]: bool, or a bias for the scores
  const int* first;               // [queries]: the mask hides every token before this one
  const T* sinks;                 // [heads], or null: a score that takes weight and adds nothing
  float* partials;                // [blocks, heads of a block, value size + 2]
  u32* arrivals;                  // [columns, heads of a block]: zero before and after the kernel
  i64 mask_stride, first_stride;
  int queries, window;            // the window counts the new token too
  float scale, soft_cap;          // a cap of 0 is none

  // Where token 0 of a head's keys (side 0) or values (side 1) would lie.
  __device__ T* head(int side, int row, int size) const {
    return reinterpret_cast<T*>(place[side]) + (row * place[2] - place[3]) * size;
  }
};

// `Rows` for a query, key and value that lie in the first operands. Fused code computes them.
template <class T, int kKeySize, int kValueSize> struct StoredRows {
  __device__ static void copy(const void* rows, u32 row, int size, T* target) {
    for (int i = threadIdx.x % 32; i < size; i += 32)
      target[i] = static_cast<const T*>(rows)[u64(row) * size + i];
  }
  __device__ static void query(void* const* x, u32 row, T* y) { copy(x[0], row, kKeySize, y); }
  __device__ static void key(void* const* x, u32 row, T* y) { copy(x[1], row, kKeySize, y); }
  __device__ static void value(void* const* x, u32 row, T* y) { copy(x[2], row, kValueSize, y); }
  __device__ static void prefetch_constants(void* const*) {}
};

constexpr int kTilesAhead = 2;
constexpr int kMostSplits = 32;  // the last block reads all the others' partial results
constexpr float kLog2e = 1.4426950409f, kNoScore = -1e30f;

template <class Mask> __device__ float mask_bias(Mask mask) {
  if constexpr (kSame<Mask, bool>) return mask ? 0.f : Max::neutral();
  else return float(mask) * kLog2e;
}

template <class Args> __device__ float score_of(const Args& args, float product) {
  const float score = product * args.scale;
  return (args.soft_cap ? args.soft_cap * tanhf(score / args.soft_cap) : score) * kLog2e;
}

// One output of a softmax that is summed in parts: value / weight, both relative to 2^top.
struct Softmax {
  float top = kNoScore, weight = 0.f, value = 0.f;

  __device__ void add(float other_top, float other_weight, float other_value) {
    const float highest = fmaxf(top, other_top);
    const float own = exp2f(top - highest), other = exp2f(other_top - highest);
    weight = weight * own + other_weight * other, value = value * own + other_value * other;
    top = highest;
  }
};

// A warp's running attention. The order of the channels within a product is free, so lane 4g + t
// loads whole 16-byte chunks. Scores come out as query g by tokens 2t, 2t + 1, 2t + 8 and 2t + 9,
// which is just how the transposed product with the values wants them.
template <class T, class Mask, int kKeySize, int kValueSize> struct WarpAttention {
  static constexpr int kKeyChunks = ceil_div(kKeySize, 32), kValueChunks = ceil_div(kValueSize, 64);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Vec<u32, 4> keys[2][kKeyChunks], values[4][kValueChunks];
  Mask masks[4];
  float top = kNoScore, weight = 0.f, sums[kValueChunks][4][4] = {};

  __device__ int own_token(int i) const { return 2 * t + i % 2 + i / 2 * 8; }

  template <int kSize>
  __device__ static Vec<u32, 4> chunk(const T* cache, int token, int end, int channel) {
    const bool inside = token < end && (kSize % 64 == 0 || channel < kSize);
    const T* source = cache + i64(token) * kSize + channel;
    return inside ? load_once<4>(reinterpret_cast<const u8*>(source)) : Vec<u32, 4>{};
  }

  __device__ void fetch_keys(const T* cache, const Mask* mask, int start, int end) {
#pragma unroll
    for (int i = 0; i < 2 * kKeyChunks; ++i)
      keys[i % 2][i / 2] = chunk<kKeySize>(cache, start + g + i % 2 * 8, end, i / 2 * 32 + 8 * t);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (start + own_token(i) < end) masks[i] = mask[start + own_token(i)];
  }

  __device__ void fetch_values(const T* cache, int start, int end) {
#pragma unroll
    for (int i = 0; i < 4 * kValueChunks; ++i)
      values[i % 4][i / 4] =
          chunk<kValueSize>(cache, start + own_token(i % 4), end, i / 4 * 64 + 8 * g);
  }

  // `query` is this lane's, in shared memory.
  template <class Args>
  __device__ Vec<f32, 4> scores(const Args& args, const T* query, int tokens) const {
    float products[2][4] = {};
#pragma unroll
    for (int j = 0; j < kKeyChunks; ++j) {
      const bool inside = kKeySize % 32 == 0 || 32 * j + 8 * t < kKeySize;
      const auto q = inside ? load<4>(reinterpret_cast<const u32*>(query + 32 * j + 8 * t))
                            : Vec<u32, 4>{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int word = i / 2 * 2;
        const Vec<u32, 4>& k = keys[i % 2][j];
        mma<T>(products[i % 2], {q[word], 0, q[word + 1], 0}, k[word], k[word + 1]);
      }
    }
    Vec<f32, 4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result[i] = own_token(i) < tokens
                      ? score_of(args, products[i / 2][i % 2]) + mask_bias(masks[i])
                      : Max::neutral();
    return result;
  }

  __device__ void accumulate(Vec<f32, 4> scores) {
    float highest = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(fmaxf(scores[2], scores[3]), top));
    highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 2));
    const float decay = exp2f(top - highest);
    top = highest, weight *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) weight += scores[i] = exp2f(scores[i] - highest);
    const auto chances = bit_cast<Vec<u32, 2>>(convert<T>(scores));
    // A lane's sums belong to queries 2t and 2t + 1.
    const float decays[2] = {__shfl_sync(kWholeWarp, decay, 8 * t),
                             __shfl_sync(kWholeWarp, decay, 8 * t + 4)};
#pragma unroll
    for (int j = 0; j < kValueChunks; ++j)
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        Vec<u32, 4> a;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[j][word][i] *= decays[i % 2];
          a[i] = __byte_perm(values[i / 2 * 2][j][word], values[i / 2 * 2 + 1][j][word],
                             i % 2 ? 0x7632 : 0x5410);
        }
        mma<T>(sums[j][word], a, chances[0], chances[1]);
      }
  }

  // Each row of `partial` gets a query's sums, then its top and its weight.
  __device__ void store_partial(float (*partial)[kValueSize + 4], int heads) {
    weight = reduce_over_row<Sum, 4>(weight, nullptr);
    if (g < heads && t == 0) partial[g][kValueSize] = top, partial[g][kValueSize + 1] = weight;
#pragma unroll
    for (int j = 0; j < kValueChunks; ++j)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int head = 2 * t + i % 2, word = i / 2 * 2, channel = 64 * j + 8 * g + 2 * word;
        const float *low = sums[j][word] + i % 2, *high = sums[j][word + 1] + i % 2;
        if (head < heads && channel < kValueSize)
          store(&partial[head][channel], Vec<f32, 4>{low[0], low[2], high[0], high[2]});
      }
  }
};

// A chain's tokens attend to each other, so its keys and values are written first. The grid is
// tokens by KV heads.
template <class T, class Mask, class Rows, int kKvHeads, int kKeySize, int kValueSize>
__global__ void __launch_bounds__(64) append_chain(const AttentionArgs<T, Mask> args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x >= args.counts[1]) return;
  const i64 slot = args.counts[0] + blockIdx.x;
  const u32 row = blockIdx.x * kKvHeads + blockIdx.y;
  if (threadIdx.x < 32)
    Rows::key(args.operands, row, args.head(0, blockIdx.y, kKeySize) + slot * kKeySize);
  else Rows::value(args.operands, row, args.head(1, blockIdx.y, kValueSize) + slot * kValueSize);
}

// Outside a chain, the kernel also writes the new key and value. kEarly promises that the cache and
// all that describes it were complete before the previous kernel began, so that they can be read
// while it runs. A block is worth starting for kSplitTiles tiles. The blocks are shared out among
// the real queries alone, so padding takes no time.
template <class T, class Mask, class Rows, int kKvHeads, int kKeySize, int kValueSize, int kGroup,
          bool kChain, bool kEarly, int kWarps, int kSplitTiles>
__global__ void __launch_bounds__(32 * kWarps) decode_attention(const AttentionArgs<T, Mask> args) {
  constexpr bool kAppends = !kChain;
  constexpr int kChunks = ceil_div(kGroup, 8), kHeads = ceil_div(kGroup, kChunks);
  __shared__ __align__(16) T queries[kHeads][kKeySize + 32], new_key[kKeySize],
      new_value[kValueSize];
  __shared__ float new_scores[kHeads];
  __shared__ bool is_last;
  extern __shared__ __align__(16) float warp_partials[][kHeads][kValueSize + 4];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  if (!kEarly) wait_for_previous_kernel();
  const int length = args.counts[0], live = args.queries > 1 ? args.counts[1] : 1;
  const u32 columns = live * kKvHeads * kChunks;
  const int column = blockIdx.x % columns;
  const int most_splits = min(int(gridDim.x / columns), kMostSplits);
  const int kv_row = column / kChunks, query = kv_row / kKvHeads;
  T* const keys = args.head(0, kChain ? kv_row % kKvHeads : kv_row, kKeySize);
  T* const values = args.head(1, kChain ? kv_row % kKvHeads : kv_row, kValueSize);
  const Mask* const mask = args.mask + query * args.mask_stride;
  const int slot = kChain ? length + query : length, stored = kChain ? length + live : length;
  const int first = min(max(args.first[query * args.first_stride], slot + 1 - args.window), stored);
  const int tiles = ceil_div(stored - first, 16);
  const int splits = max(min(ceil_div(tiles, kSplitTiles), most_splits), 1);
  // Blocks that a short cache leaves over share out the heads, which shortens each one's epilogue.
  const int split = blockIdx.x / columns % splits, part = blockIdx.x / columns / splits;
  const int part_heads = ceil_div(kHeads, min(most_splits / splits, ceil_div(kHeads, 2)));
  const int skipped = part * part_heads, first_head = column % kChunks * kHeads + skipped;
  const int heads = min(min(part_heads, kHeads - skipped), kGroup - first_head);
  if (heads <= 0) return;
  const int first_row = kv_row * kGroup + first_head;
  const int share = 16 * ceil_div(tiles, splits), end = min(first + (split + 1) * share, stored);
  const bool takes_new = kAppends && split == 0;
  WarpAttention<T, Mask, kKeySize, kValueSize> attention;
  int start = first + split * share + 16 * warp;
  attention.fetch_keys(keys, mask, start, end), attention.fetch_values(values, start, end);
  const float new_bias = mask_bias(mask[slot]);
  // Registers hold only one tile, so the next few wait in L2.
  const auto prefetch_tile = [&](int first_token) {
    const int tokens = min(end - first_token, 16);
    if (tokens <= 0) return;
    prefetch(keys + i64(first_token) * kKeySize, tokens * kKeySize * sizeof(T));
    prefetch(values + i64(first_token) * kValueSize, tokens * kValueSize * sizeof(T));
  };
  if (lane < kTilesAhead) prefetch_tile(start + (lane + 1) * 16 * kWarps);
  if (threadIdx.x == 0) Rows::prefetch_constants(args.operands);
  if (kEarly) wait_for_previous_kernel();
  let_next_kernel_start();

  for (int row = warp; row < heads + 2 * takes_new; row += kWarps) {
    if (row < heads) Rows::query(args.operands, first_row + row, queries[row]);
    if constexpr (kAppends) {
      if (row == heads) Rows::key(args.operands, kv_row, new_key);
      if (row > heads) Rows::value(args.operands, kv_row, new_value);
    }
  }
  __syncthreads();
  for (; start < end; start += 16 * kWarps) {
    const auto scores = attention.scores(args, queries[min(lane / 4, heads - 1)], end - start);
    attention.fetch_keys(keys, mask, start + 16 * kWarps, end);
    if (lane == 0) prefetch_tile(start + (kTilesAhead + 1) * 16 * kWarps);
    attention.accumulate(scores);
    attention.fetch_values(values, start + 16 * kWarps, end);
  }
  attention.store_partial(warp_partials[warp], heads);
  for (int head = kWarps - 1 - warp; takes_new && head < heads; head += kWarps) {
    float product = 0.f;
    for (int i = lane; i < kKeySize; i += 32)
      product += float(queries[head][i]) * float(new_key[i]);
    product = reduce_over_row<Sum, 32>(product, nullptr);
    if (lane == 0) new_scores[head] = score_of(args, product) + new_bias;
  }
  if (takes_new && first_head == 0) {
    for (int i = threadIdx.x; i < kKeySize; i += 32 * kWarps)
      keys[i64(slot) * kKeySize + i] = new_key[i];
    for (int i = threadIdx.x; i < kValueSize; i += 32 * kWarps)
      values[i64(slot) * kValueSize + i] = new_value[i];
  }
  __syncthreads();

  const auto finish = [&](int head, int channel, Softmax total) {
    if (args.sinks)
      total.add(float(args.sinks[(first_row + head) % (kKvHeads * kGroup)]) * kLog2e, 1.f, 0.f);
    const float y = total.weight == 0.f ? 0.f : total.value / total.weight;  // all may be hidden
    const int copies = query == live - 1 ? args.queries - query : 1;  // for the padding too
    for (int i = 0; i < copies; ++i)
      args.out[i64(first_row + head + i * kKvHeads * kGroup) * kValueSize + channel] = T(y);
  };
  const auto partial = [&](int of_split, int head) {
    return args.partials +
           ((i64(column) * most_splits + of_split) * kHeads + skipped + head) * (kValueSize + 2);
  };
  for (int i = threadIdx.x; i < heads * kValueSize; i += 32 * kWarps) {
    const int head = i / kValueSize, channel = i % kValueSize;
    Softmax total;
#pragma unroll
    for (int w = 0; w < kWarps; ++w)
      total.top = fmaxf(total.top, warp_partials[w][head][kValueSize]);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float* const row = warp_partials[w][head];
      const float factor = exp2f(row[kValueSize] - total.top);
      total.weight += factor * row[kValueSize + 1], total.value += factor * row[channel];
    }
    if (takes_new) total.add(new_scores[head], 1.f, float(new_value[channel]));
    if (splits == 1) {
      finish(head, channel, total);
    } else {
      float* const row = partial(split, head);
      row[channel] = total.value;
      if (channel == 0) row[kValueSize] = total.top, row[kValueSize + 1] = total.weight;
    }
  }
  if (splits == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) is_last = arrive_last(args.arrivals + column * kHeads + skipped, splits);
  __syncthreads();
  for (int i = threadIdx.x; is_last && i < heads * kValueSize; i += 32 * kWarps) {
    const int head = i / kValueSize, channel = i % kValueSize;
    Softmax total;
#pragma unroll 8
    for (int other = 0; other < splits; ++other) {
      const float* const row = partial(other, head);
      total.add(__ldcg(row + kValueSize), __ldcg(row + kValueSize + 1), __ldcg(row + channel));
    }
    finish(head, channel, total);
  }
}

}  // namespace quantkit
