// Types, vectors and conversions that every kernel uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace quantkit {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B> struct Either {
  using Type = A;
};
template <class A, class B> struct Either<false, A, B> {
  using Type = B;
};

constexpr u32 kWholeWarp = 0xffffffff;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The size of a kernel's one parameter, which the host's mirror of that struct must have too.
template <class Args> constexpr int argument_bytes(void (*)(Args)) { return sizeof(Args); }

template <class To, class From> __device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Elements that move in one access of up to 16 bytes.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vec {
  T values[kCount];
  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// Memory is accessed as integers, or the compiler may split a vector of 16-bit floats.
template <int kBytes> struct BitsOf {
  using Type = Vec<uint4, kBytes / 16>;
};
template <> struct BitsOf<1> {
  using Type = u8;
};
template <> struct BitsOf<2> {
  using Type = u16;
};
template <> struct BitsOf<4> {
  using Type = u32;
};
template <> struct BitsOf<8> {
  using Type = uint2;
};

template <int kCount, class T> __device__ Vec<T, kCount> load(const T* source) {
  using Bits = typename BitsOf<sizeof(T) * kCount>::Type;
  const Bits bits = *reinterpret_cast<const Bits*>(source);
  return bit_cast<Vec<T, kCount>>(bits);
}

template <int kCount, class T> __device__ void store(T* target, const Vec<T, kCount>& value) {
  using Bits = typename BitsOf<sizeof(T) * kCount>::Type;
  *reinterpret_cast<Bits*>(target) = bit_cast<Bits>(value);
}

// Floats order as these integers do. As in torch, NaN comes above all, and -0 equals 0.
__device__ inline u32 rank_of(float value) {
  const u32 bits = __float_as_uint(value + 0.f);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// Two 16-bit floats in one register.
template <class T> struct PairOf;
template <> struct PairOf<f16> {
  using Type = __half2;
};
template <> struct PairOf<bf16> {
  using Type = __nv_bfloat162;
};
template <class T> using Pair = typename PairOf<T>::Type;

template <class T> __device__ Pair<T> round_pair(float low, float high) {
  if constexpr (kSame<T, f16>) return __floats2half2_rn(low, high);
  else return __floats2bfloat162_rn(low, high);
}

// Converts each element, rounding to nearest even.
template <class To, class From, int kCount>
__device__ Vec<To, kCount> convert(const Vec<From, kCount>& from) {
  Vec<To, kCount> to;
  if constexpr (kSame<From, f32> && sizeof(To) == 2 && kCount % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const Pair<To> pair = round_pair<To>(from[i], from[i + 1]);
      to[i] = pair.x, to[i + 1] = pair.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = To(float(from[i]));
  }
  return to;
}

}  // namespace quantkit
