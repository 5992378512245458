// Dropout's random numbers. quantkit/ops/philox.py gives the same ones in plain torch.
#pragma once

#include "common.cuh"

namespace quantkit {

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), whose constants these are.
__device__ inline Vec<u32, 4> philox(Vec<u32, 4> counter, u64 key) {
  u32 low = key, high = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 a = u64(0xD2511F53u) * counter[0], b = u64(0xCD9E8D57u) * counter[2];
    counter = {u32(b >> 32) ^ counter[1] ^ low, u32(b), u32(a >> 32) ^ counter[3] ^ high, u32(a)};
    low += 0x9E3779B9u, high += 0xBB67AE85u;
  }
  return counter;
}

// 1 for each element whose 16-bit draw reaches `threshold`. A draw depends on the seed, the row and
// the column alone, so every vector width and block shape gives the same mask.
template <int kCount>
__device__ Vec<u8, kCount> keep_mask(u64 seed, u64 row, u32 column, u32 threshold) {
  const Vec<u32, 4> words = philox({column / 8, 0, u32(row), u32(row >> 32)}, seed);
  Vec<u8, kCount> keep;
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const u32 draw = column % 8 / kCount * kCount + j;
    const u32 word = draw < 4 ? (draw < 2 ? words[0] : words[1]) : (draw < 6 ? words[2] : words[3]);
    keep[j] = (word >> 16 * (draw % 2) & 0xffff) >= threshold;
  }
  return keep;
}

}  // namespace quantkit
