// Rotary position embedding of Q and K, in place.
//
// A thread owns two vectors of kCount channels, which hold kCount whole pairs, in kHeads heads of
// one token. It works out its angles once for all those heads.
#pragma once

#include "ptx.cuh"

namespace quantkit {

// [batch, heads, tokens, channels], with contiguous channels.
template <class T> struct Heads {
  T* data;
  i64 batch_stride, head_stride, token_stride;

  __device__ T* at(i64 batch, i64 head, i64 token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

struct Turn {
  float cos, sin;
};

// Angles of position * frequency. Without ids, a position is the token's index plus an offset.
template <class Id, class Frequency> struct Angles {
  const Id* ids;  // may be null
  i64 batch_stride, token_stride;
  const Id* device_offset;  // may be null
  i64 offset;
  const Frequency* frequencies;  // if null, pair i has the frequency ratio^i
  double ratio;

  template <int kPairs> __device__ Turn operator()(i64 batch, i64 token, int pair) const {
    const i64 position = ids ? ids[batch * batch_stride + token * token_stride]
                             : token + (device_offset ? *device_offset : offset);
    double frequency = 1., power = ratio;
#pragma unroll
    for (int bit = 1; bit < kPairs; bit *= 2, power *= power) frequency *= pair & bit ? power : 1.;
    if (frequencies) frequency = frequencies[pair];
    // Whole turns go in fp64, because an fp32 angle is off by 0.004 at position 131,071.
    const double turns = position * 0.15915494309189535 * frequency;
    const float angle = float(turns - rint(turns)) * 6.2831853f;
    return {__cosf(angle), __sinf(angle)};
  }
};

template <class T, class A> struct RotaryArgs {
  Heads<T> q, k;
  i64 batch, tokens;
  A angles;
};

template <class T, class A, int kPairs, bool kInterleaved, int kCount, int kQHeads, int kKHeads,
          int kHeads>
__global__ void __launch_bounds__(128) rotary(const RotaryArgs<T, A> args) {
  constexpr int kQGroups = ceil_div(kQHeads, kHeads), kKGroups = ceil_div(kKHeads, kHeads);
  constexpr int kHeadThreads = kPairs / kCount;
  constexpr int kTokenThreads = kHeadThreads * (kQGroups + kKGroups);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 thread = blockIdx.x * 128ull + threadIdx.x, row = thread / kTokenThreads;
  if (row >= args.batch * args.tokens) return;
  const i64 batch = row / args.tokens, token = row % args.tokens;
  const int group = thread % kTokenThreads / kHeadThreads, part = thread % kHeadThreads;
  // Neighbouring lanes take neighbouring vectors, unless a vector is too short for a pair.
  constexpr bool kAdjacent = kInterleaved && kCount == 1;
  const int starts[2] = {kAdjacent ? 2 * part : kCount * part,
                         kAdjacent ? 2 * part + 1 : kCount * part + kPairs};

  const bool is_q = group < kQGroups;
  const int first_head = (group - (is_q ? 0 : kQGroups)) * kHeads;
  const int heads =
      kQHeads % kHeads || kKHeads % kHeads ? (is_q ? kQHeads : kKHeads) - first_head : kHeads;
  const Heads<T> x = is_q ? args.q : args.k;
  T* const start = x.at(batch, first_head, token);
  Vec<T, kCount> stored[kHeads][2];
#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i)
    if (i / 2 < heads)
      stored[i / 2][i % 2] = load<kCount>(start + i / 2 * x.head_stride + starts[i % 2]);

  Turn turns[kCount];
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const int pair = kInterleaved ? (starts[2 * j / kCount] + 2 * j % kCount) / 2 : starts[0] + j;
    turns[j] = args.angles.template operator()<kPairs>(batch, token, pair);
  }
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    Vec<f32, kCount> values[2] = {convert<f32>(stored[h][0]), convert<f32>(stored[h][1])};
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const int first = kInterleaved ? 2 * j : j, second = kInterleaved ? 2 * j + 1 : j + kCount;
      float &a = values[first / kCount][first % kCount],
            &b = values[second / kCount][second % kCount];
      const float rotated = a * turns[j].cos - b * turns[j].sin;
      b = b * turns[j].cos + a * turns[j].sin, a = rotated;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) store(start + h * x.head_stride + starts[i], convert<T>(values[i]));
  }
}

}  // namespace quantkit
