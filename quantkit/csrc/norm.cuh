// LayerNorm and RMSNorm of r = residual + dropout(x + x_bias), or of x alone.
//
// kRowThreads threads share a row and take turns over its vectors of kCount. They hold the row in
// registers, or read it again for each pass if it is too wide for that. The variance is taken
// around the mean, in a pass of its own, so a large mean costs no accuracy.
#pragma once

#include "philox.cuh"
#include "ptx.cuh"
#include "reduce.cuh"

namespace quantkit {

// P is the type of the parameters. Pointers that no flag of the kernel covers may be null.
template <class T, class P> struct NormArgs {
  const T *x, *x_bias, *residual;
  const P *weight, *bias;
  const u64* seed;
  T *y, *new_residual;
  u8* mask;
  float *mean, *variance;
  i64 x_stride, residual_stride, rows;
  float eps, factor;  // the factor multiplies what dropout keeps
  u32 threshold;
};

template <class T, class P, int kWidth, int kCount, int kRowThreads, int kThreads, bool kCentered,
          bool kXBias, bool kResidual, bool kDropout, bool kWeight, bool kBias>
__global__ void __launch_bounds__(kThreads) norm(const NormArgs<T, P> args) {
  constexpr int kIterations = ceil_div(kWidth, kRowThreads * kCount);
  constexpr bool kHeld = kIterations * kCount <= 32;
  using Values = Vec<f32, kCount>;
  __shared__ float scratch[2][kThreads / 32];
  let_next_kernel_start();
  if (kWeight && blockIdx.x == 0 && threadIdx.x == 0)
    prefetch(args.weight, min(kWidth, 16384) * sizeof(P));
  wait_for_previous_kernel();

  // Threads past the last row repeat it, so that they reach the barriers.
  const i64 own_row = i64(blockIdx.x) * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const i64 row = min(own_row, args.rows - 1), out = row * kWidth;
  const int thread = threadIdx.x % kRowThreads;
  const u64 seed = kDropout ? *args.seed : 0;
  const auto for_each_vector = [&](auto visit) {
#pragma unroll(kHeld ? kIterations : 4)
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      const int column = (iteration * kRowThreads + thread) * kCount;
      if (kWidth % (kRowThreads * kCount) == 0 || column < kWidth)
        visit(kHeld ? iteration : 0, column);
    }
  };

  struct Input {
    Values values;
    Vec<u8, kCount> keep;
  };
  const auto read = [&](int column) {
    Input input = {convert<f32>(load<kCount>(args.x + row * args.x_stride + column))};
    if constexpr (kResidual) {
      const auto residual = load<kCount>(args.residual + row * args.residual_stride + column);
      const auto x_bias = kXBias ? load<kCount>(args.x_bias + column) : Vec<T, kCount>();
      if constexpr (kDropout) input.keep = keep_mask<kCount>(seed, row, column, args.threshold);
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const float x = kXBias ? input.values[j] + float(x_bias[j]) : input.values[j];
        input.values[j] =
            !kDropout || input.keep[j] ? x * args.factor + float(residual[j]) : float(residual[j]);
      }
      input.values =
          convert<f32>(convert<T>(input.values));  // the statistics are those of the stored r
    }
    return input;
  };
  Input held[kHeld ? kIterations : 1] = {};
  if constexpr (kHeld) {
    for_each_vector([&](int iteration, int column) { held[iteration] = read(column); });
  }
  const auto input_at = [&](int iteration, int column) {
    return kHeld ? held[iteration] : read(column);
  };

  const auto mean_of = [&](auto term, float* scratch) {
    float sum = 0.f;
    for_each_vector([&](int iteration, int column) {
      float part = 0.f;
      for (const float value : input_at(iteration, column).values.values) part += term(value);
      sum += part;
    });
    return reduce_over_row<Sum, kRowThreads>(sum, scratch) / kWidth;
  };
  const float mean = kCentered ? mean_of([](float r) { return r; }, scratch[0]) : 0.f;
  const float variance = mean_of([&](float r) { return (r - mean) * (r - mean); }, scratch[1]);
  const float gain = rsqrtf(variance + args.eps);
  if (own_row != row) return;

  for_each_vector([&](int iteration, int column) {
    const Input input = input_at(iteration, column);
    const auto weight = kWeight ? load<kCount>(args.weight + column) : Vec<P, kCount>();
    const auto bias = kBias ? load<kCount>(args.bias + column) : Vec<P, kCount>();
    Values y;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      y[j] = (input.values[j] - mean) * gain;
      if constexpr (kWeight) y[j] *= float(weight[j]);
      if constexpr (kBias) y[j] += float(bias[j]);
    }
    store(args.y + out + column, convert<T>(y));
    if constexpr (kResidual) store(args.new_residual + out + column, convert<T>(input.values));
    if (kDropout && args.mask) store(args.mask + out + column, input.keep);
  });
  if (args.mean && thread == 0) args.mean[row] = mean, args.variance[row] = variance;
}

}  // namespace quantkit
