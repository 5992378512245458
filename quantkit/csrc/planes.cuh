// Codes of 3, 5 or 6 bits, which lie in a low plane and a high one (quantkit/schemes/layout.py).
#pragma once

#include "int4.cuh"
#include "int8.cuh"

namespace quantkit {

// What stands for a word of 4-bit codes. The code that would be in nibble q has its low bits from
// bit 4q of `low` on. Its high bits are in `high` where they would follow those, modulo 32. Other
// bits belong to the neighbouring words.
struct PlaneWord {
  u32 low, high;
};

template <class Format, int kBits> struct Planes : Integer<Format, kBits> {
  using Word = PlaneWord;
  static constexpr int kLowBits = kBits < 4 ? 2 : 4, kHighBits = kBits - kLowBits;

  // Word t of a chunk, from the stored words that hold its two planes.
  __device__ static Word word(u32 low, u32 high, u32 t) {
    return {low >> t * kLowBits % 4, rotate_left(high, kLowBits - t * kHighBits % 4)};
  }

  __device__ static Pair<f16> levels(Word word, u32 j, u32 zero) {
    return Integer<Format, kBits>::levels(joined(word, j, 0x00010001), 0, zero);
  }

  // Three bits go on as int4's nibbles, and more as int8's bytes.
  __device__ static constexpr int weight_of_field(int j) {
    return kBits < 4 ? Int4::weight_of_field(j) : 1;
  }

  __device__ static u32 masked(Word word, int j, u32 exponents = 0) {
    if constexpr (kBits > 4) return Int8::masked(joined(word, j % 2, 0x01010101), j / 2, exponents);
    const u32 nibbles = select_bits(0x33333333, word.low, word.high);
    return mask_and_flip(nibbles >> j / 2 * 8, 0x00070007 * weight_of_field(j), exponents);
  }

 private:
  // Whole codes at the bits that are set in `places`, from nibble `first` on.
  __device__ static u32 joined(Word word, u32 first, u32 places) {
    constexpr u32 kLowMask = (1 << kLowBits) - 1, kHighMask = (1 << kBits) - 1 - kLowMask;
    const u32 high = rotate_left(word.high, 32 - 4 * first) & places * kHighMask;
    return mask_and_flip(word.low >> 4 * first, places * kLowMask, high);
  }
};

}  // namespace quantkit
