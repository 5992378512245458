// out[t] = table[ids[t]] + position_table[position of t], for sequences laid end to end.
//
// A thread writes kVectors vectors of kCount in one row, and every row is written: with NaN where
// an id or a sequence does not exist, and with zeros past the live count.
#pragma once

#include "weight.cuh"

namespace quantkit {

template <class Element, i64 kRows> struct DenseTable {
  static constexpr i64 kN = kRows;
  const Element* data;
  i64 stride, unused;  // as large as a Weight
};

template <class T, int kCount, class Element, i64 kRows>
__device__ Vec<T, kCount> read_table(const DenseTable<Element, kRows>& table, i64 row, int column) {
  const auto values = load<kCount>(table.data + row * table.stride + column);
  if constexpr (kSame<T, Element>) return values;
  else return convert<T>(values);
}

template <class T, int kCount, class W>
__device__ Vec<T, kCount> read_table(const W& table, i64 row, int column) {
  if constexpr (kCount > 1) return convert<T>(load_weights<kCount>(table, row, column));
  const Vec<f32, 2> pair = load_weights<2>(table, row, column & ~1);
  return {T(column % 2 ? pair[1] : pair[0])};
}

// Without `sequences`, all tokens belong to sequence 0. `starts`, `seen` and `live` may be null
// too.
template <class T, class Table, class Positions, class Id, class Index> struct EmbedArgs {
  Table table;
  Positions positions;
  const Id* ids;
  const Index *sequences, *starts, *seen, *live;
  T* out;
  i64 tokens, sequence_count, offset;
};

// Positions::kN is 0 where there is no position table.
template <class T, class Table, class Positions, class Id, class Index, int kWidth, int kCount,
          int kVectors>
__global__ void __launch_bounds__(256)
    ragged_embed(const EmbedArgs<T, Table, Positions, Id, Index> args) {
  constexpr int kRowThreads = ceil_div(kWidth / kCount, kVectors);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 thread = blockIdx.x * 256ull + threadIdx.x;
  const i64 token = thread / kRowThreads;
  if (token >= args.tokens) return;

  const bool live = !args.live || token < *args.live;
  const i64 id = args.ids[token], sequence = args.sequences ? args.sequences[token] : 0;
  const bool valid =
      live && id >= 0 && id < Table::kN && sequence >= 0 && sequence < args.sequence_count;
  i64 position = token + args.offset;
  if (valid && args.starts) position -= args.starts[sequence];
  if (valid && args.seen) position += args.seen[sequence];
  position = max(0ll, min(position, i64(Positions::kN) - 1));

  Vec<T, kCount> rows[kVectors], added[kVectors];
  const auto column = [&](int i) { return int(i * kRowThreads + thread % kRowThreads) * kCount; };
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (!valid || column(i) >= kWidth) break;
    rows[i] = read_table<T, kCount>(args.table, id, column(i));
    if constexpr (Positions::kN > 0)
      added[i] = read_table<T, kCount>(args.positions, position, column(i));
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (column(i) >= kWidth) break;
    if (!valid || Positions::kN > 0) {
      Vec<f32, kCount> sum;
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        sum[j] = valid ? float(rows[i][j]) + float(added[i][j]) : live ? nanf("") : 0.f;
      rows[i] = convert<T>(sum);
    }
    store(args.out + token * kWidth + column(i), rows[i]);
  }
}

}  // namespace quantkit
