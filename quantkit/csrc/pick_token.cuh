// Greedy decoding's choice from each row of logits: the first of the highest, or a NaN if any is.
//
// The result also goes straight to pinned host memory, which saves two copies in each step.
#pragma once

#include "ptx.cuh"

namespace quantkit {

template <class T> struct PickArgs {
  const T* logits;
  i64* token;
  i64* on_host;  // the token, and whether its logit is finite
  i64 logits_stride, token_stride;
};

template <class T, int kWidth, int kCount>
__global__ void __launch_bounds__(1024) pick_token(const PickArgs<T> args) {
  __shared__ u64 of_warps[32];
  const auto highest_in_warp = [](u64 key) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      key = max(key, __shfl_xor_sync(kWholeWarp, key, distance));
    return key;
  };
  const T* const logits = args.logits + blockIdx.x * args.logits_stride;
  wait_for_previous_kernel();
  u32 best = 0, place = 0;
#pragma unroll 8
  for (int column = threadIdx.x * kCount; column < kWidth; column += 1024 * kCount) {
    const auto values = load<kCount>(logits + column);
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      if (const u32 rank = rank_of(float(values[j])); rank > best) best = rank, place = column + j;
  }
  const u64 own = highest_in_warp(u64(best) << 32 | ~place);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  const u32 token = ~u32(highest_in_warp(of_warps[threadIdx.x % 32]));
  if (threadIdx.x > 0) return;
  args.on_host[2 * blockIdx.x] = args.token[blockIdx.x * args.token_stride] = token;
  args.on_host[2 * blockIdx.x + 1] = isfinite(float(logits[token]));
}

}  // namespace quantkit
