// Reductions over the threads that share a row.
#pragma once

#include "common.cuh"

namespace quantkit {

struct Sum {
  __device__ static float neutral() { return 0.f; }
  __device__ static float of(float a, float b) { return a + b; }
};

// As in torch, and unlike fmaxf, a NaN wins.
struct Max {
  __device__ static float neutral() { return __uint_as_float(0xff800000); }  // minus infinity
  __device__ static float of(float a, float b) { return a > b || a != a ? a : b; }
};

// The result is given to each thread of the row. `scratch` has a float for each warp of the block,
// and must not have served another reduction.
template <class Reduction, int kRowThreads>
__device__ float reduce_over_row(float value, float* scratch) {
#pragma unroll
  for (int distance = 1; distance < kRowThreads && distance < 32; distance *= 2)
    value = Reduction::of(value, __shfl_xor_sync(kWholeWarp, value, distance));
  if constexpr (kRowThreads > 32) {
    constexpr int kWarps = kRowThreads / 32;
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    const float of_warp = scratch[threadIdx.x / kRowThreads * kWarps + threadIdx.x % kWarps];
    return reduce_over_row<Reduction, kWarps>(of_warp, scratch);
  }
  return value;
}

}  // namespace quantkit
