// The inner loop of gptq: round up to kInputs inputs one by one, each passing its error on to the
// later ones. A thread owns one output channel, and keeps what its inputs aim for in registers.
// Each row of the grid takes one matrix of a batch.
#pragma once

#include "schemes.cuh"

namespace quantkit {

struct RoundInOrderArgs {
  float* levels;  // [matrices, inputs of width, channels]: what to aim for, and then the level
  float* errors;  // likewise: the target, and then what its level falls short by
  const float* shares;  // [matrices, inputs, inputs]: row i spreads the error of input i
  const i64* groups;    // [matrices, inputs of width]: rows of the next four
  const float *step, *per_step, *lowest, *highest;  // [groups of all matrices, channels]
  i64 inputs, width, channels;
};

template <class Format, int kInputs>
__global__ void __launch_bounds__(128) round_in_order(const RoundInOrderArgs args) {
  __shared__ float shares[kInputs][kInputs];
  const i64 matrix = blockIdx.y, first = matrix * args.width;
  wait_for_previous_kernel();
  for (int index = threadIdx.x; index < kInputs * kInputs; index += blockDim.x) {
    const int i = index / kInputs, j = index % kInputs;
    const i64 place = (matrix * args.inputs + i) * args.inputs + j;
    shares[i][j] = max(i, j) < args.inputs ? args.shares[place] : 0.0f;
  }
  __syncthreads();
  const i64 channel = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (channel >= args.channels) return;

  float aims[kInputs];
#pragma unroll
  for (int i = 0; i < kInputs; ++i)
    aims[i] = i < args.inputs ? args.levels[(first + i) * args.channels + channel] : 0.0f;
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    if (i >= args.inputs) return;
    const i64 own = (first + i) * args.channels + channel;
    const i64 group = args.groups[first + i] * args.channels + channel;
    const float aim = aims[i] * args.per_step[group];
    const float level = Format::nearest(aim, args.lowest[group], args.highest[group]);
    const float error = args.errors[own] - level * args.step[group];
    args.levels[own] = level;
    args.errors[own] = error;
#pragma unroll
    for (int j = i + 1; j < kInputs; ++j) aims[j] += shares[i][j] * error;
  }
}

}  // namespace quantkit
