// The frame of the kernels that quantkit/fusion/ writes: elementwise work and reductions on rows.
//
// kThreads threads share a row of kVectors vectors of kCount columns, and hold it in registers.
// Column kCount * u + v is element v of vector u. Floats are held in fp32, and rounded wherever the
// model's own code rounds them.
#pragma once

#include "activation.cuh"
#include "ptx.cuh"
#include "reduce.cuh"

namespace quantkit {

template <class T> __device__ auto widen(T x) {
  if constexpr (kSame<T, f16> || kSame<T, bf16>) return float(x);
  else return x;
}

template <int kThreads, int kVectors, int kCount> struct Row {
  static constexpr int kIterations = ceil_div(kVectors, kThreads), kHeld = kIterations * kCount;
  static constexpr int kRowThreads = kThreads;

  // f(e, u, v) for each column that this thread holds, where e counts them.
  template <class F> __device__ static auto each(F f) {
    Vec<decltype(f(0, 0u, 0u)), kHeld> values;
#pragma unroll
    for (int e = 0; e < kHeld; ++e) values[e] = f(e, vector(e / kCount), u32(e % kCount));
    return values;
  }

  // Vector u lies at source + offset(u).
  template <class T, class F> __device__ static auto read(const T* source, F offset) {
    Vec<T, kCount> vectors[kIterations];
#pragma unroll
    for (int i = 0; i < kIterations; ++i) vectors[i] = load<kCount>(source + offset(vector(i)));
    return each([&](int e, u32, u32) { return widen(vectors[e / kCount][e % kCount]); });
  }

  template <class T, class F> __device__ static void write(T* row, F value) {
#pragma unroll
    for (int i = 0; i < kIterations; ++i) {
      Vec<T, kCount> values;
#pragma unroll
      for (int v = 0; v < kCount; ++v) values[v] = T(value(i * kCount + v));
      if (is_inside(i)) store(row + vector(i) * kCount, values);
    }
  }

  template <class Reduction, class F> __device__ static float reduce(float* scratch, F value) {
    float total = Reduction::neutral();
#pragma unroll
    for (int e = 0; e < kHeld; ++e)
      if (is_inside(e / kCount)) total = Reduction::of(total, value(e));
    return reduce_over_row<Reduction, kThreads>(total, scratch);
  }

 private:
  __device__ static bool is_inside(int i) {
    return kVectors % kThreads == 0 || i * kThreads + threadIdx.x % kThreads < kVectors;
  }

  // A thread past the end repeats the last vector, so that its loads are valid.
  __device__ static u32 vector(int i) {
    return is_inside(i) ? i * kThreads + threadIdx.x % kThreads : kVectors - 1;
  }
};

constexpr int kMostOperands = 24;

struct RowsArgs {
  void* operands[kMostOperands];
  u32 rows;
};

// `Program::run(operands, row, writes)` is the generated code.
template <class Program, int kBlockThreads>
__global__ void __launch_bounds__(kBlockThreads) rows(const RowsArgs args) {
  constexpr int kRowThreads = Program::Shape::kRowThreads;
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x == 0) Program::prefetch_constants(args.operands);
  wait_for_previous_kernel();
  // Threads past the last row repeat it, so that they reach the barriers.
  const u32 row = blockIdx.x * (kBlockThreads / kRowThreads) + threadIdx.x / kRowThreads;
  Program::run(args.operands, min(row, args.rows - 1), row < args.rows);
}

}  // namespace quantkit
