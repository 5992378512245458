// The recurrence of linear attention and of state-space layers (quantkit/ops/scan.py).
//
// The columns of a head's state do not depend on each other. So four lanes keep one column in
// registers from the first token to the last, and a block has 32 columns. Queries and keys pass
// through shared memory, kScanTokens at a time.
#pragma once

#include "ptx.cuh"
#include "reduce.cuh"

namespace quantkit {

constexpr int kScanThreads = 128, kColumnLanes = 4, kScanTokens = 16;
constexpr int kScanColumns = kScanThreads / kColumnLanes;

template <class T> struct ScanArgs {
  const T *q, *k, *v;
  const float *log_decay, *rate;
  const float* old_state;  // null for zeros
  float *y, *state;
  int tokens, heads, heads_per_key;
  float scale;
};

template <class T, int kKeys, int kValues, bool kCorrects, bool kNormalizes>
__global__ void __launch_bounds__(kScanThreads) scan(const ScanArgs<T> args) {
  constexpr int kHeld = kKeys / kColumnLanes, kBlocks = ceil_div(kValues, kScanColumns);
  constexpr int kWarps = kScanThreads / 32, kWarpTokens = kScanTokens / kWarps;
  constexpr int kLoads = ceil_div(kKeys, 32);
  __shared__ __align__(16) float queries[kScanTokens][kKeys], keys[kScanTokens][kKeys];
  __shared__ float values[kScanTokens][kScanColumns], decays[kScanTokens], rates[kScanTokens];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, part = threadIdx.x % kColumnLanes;
  const int first_column = blockIdx.x % kBlocks * kScanColumns;
  const int head = blockIdx.x / kBlocks % args.heads;
  const int own = threadIdx.x / kColumnLanes, column = min(first_column + own, kValues - 1);
  const bool writes = first_column + own < kValues;
  const i64 sequence = blockIdx.x / kBlocks / args.heads;
  const i64 start = (sequence * args.heads + head) * kKeys * kValues + column;
  // A lane has every fourth run of four rows, so that the lanes' vectors fall in different banks.
  const auto row = [&](int i) { return i / 4 * 4 * kColumnLanes + 4 * part + i % 4; };
  let_next_kernel_start();
  wait_for_previous_kernel();

  float state[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    state[i] = args.old_state ? args.old_state[start + row(i) * kValues] : 0.f;

  for (int first = 0; first < args.tokens; first += kScanTokens) {
    const int count = min(kScanTokens, args.tokens - first);
    const auto place = [&](int t) {
      return (sequence * args.tokens + first + min(t, count - 1)) * args.heads + head;
    };
    // All loads are in flight before the first is needed.
    float q[kWarpTokens][kLoads], k[kWarpTokens][kLoads], v[kWarpTokens];
    float log_decay[kWarpTokens], rate[kWarpTokens];
#pragma unroll
    for (int j = 0; j < kWarpTokens; ++j) {
      const i64 at = place(j * kWarps + warp), key = at / args.heads_per_key * kKeys;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const bool is_inside = kKeys % 32 == 0 || 32 * i + lane < kKeys;
        q[j][i] = is_inside ? float(args.q[key + 32 * i + lane]) : 0.f;
        k[j][i] = is_inside ? float(args.k[key + 32 * i + lane]) : 0.f;
      }
      v[j] = float(args.v[at * kValues + min(first_column + lane, kValues - 1)]);
      log_decay[j] = args.log_decay[at], rate[j] = args.rate[at];
    }
    const auto put = [&](float* target, const float(&x)[kLoads], float factor) {
      if constexpr (kNormalizes) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < kLoads; ++i) squares += x[i] * x[i];
        factor *= rsqrtf(reduce_over_row<Sum, 32>(squares, nullptr) + 1e-6f);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        if (kKeys % 32 == 0 || 32 * i + lane < kKeys) target[32 * i + lane] = x[i] * factor;
    };
    __syncthreads();  // the last tokens have been read
#pragma unroll
    for (int j = 0; j < kWarpTokens; ++j) {
      const int t = j * kWarps + warp;
      put(queries[t], q[j], args.scale);
      put(keys[t], k[j], 1.f);
      values[t][lane] = v[j];
      if (lane == 0) decays[t] = expf(log_decay[j]), rates[t] = rate[j];
    }
    __syncthreads();

    const auto read = [&](const float* x) {
      Vec<f32, kHeld> held;
#pragma unroll
      for (int i = 0; i < kHeld; i += 4) {
        const auto four = load<4>(x + row(i));
#pragma unroll
        for (int j = 0; j < 4; ++j) held[i + j] = four[j];
      }
      return held;
    };
    const auto times_state = [&](const Vec<f32, kHeld>& x) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < kHeld; ++i) sums[i % 4] += x[i] * state[i];
      return reduce_over_row<Sum, kColumnLanes>(sums[0] + sums[1] + (sums[2] + sums[3]), nullptr);
    };
    float* y = args.y + place(0) * kValues + column;
#pragma unroll 2
    for (int t = 0; t < count; ++t, y += args.heads * kValues) {
      const auto key = read(keys[t]);
      const float decay = decays[t], recalled = kCorrects ? decay * times_state(key) : 0.f;
      const float update = rates[t] * (values[t][own] - recalled);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) state[i] = decay * state[i] + key[i] * update;
      const float result = times_state(read(queries[t]));
      if (writes && part == 0) *y = result;
    }
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    if (writes) args.state[start + row(i) * kValues] = state[i];
}

}  // namespace quantkit
