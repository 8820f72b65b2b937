// Vectors as wide as the instruction set being compiled for, on the compiler's vector extensions.
#pragma once

#include <cstdint>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace plimsoll {
namespace {

// kAccumulators is how many vector registers a matmul tile may fill.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
typedef int16_t SignedHalves __attribute__((vector_size(kLanes * 2)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Unlike memcpy, this keeps a vector's type, and so its register.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T = Floats>
INLINE T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
INLINE void store(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

// Subtracting zero, unlike adding it, changes no float, so this compiles to a bare broadcast.
INLINE Floats splat(float value) { return value - Floats{}; }

// The first `count` floats, and `fill` in any lanes beyond them.
INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(splat(fill), (1 << max(0, count)) - 1, from);
#else
  Floats value = splat(fill);
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
#endif
}

template <class T, class Vector>
INLINE void store_some(T* to, Vector value, int count) {
  if (count >= kLanes) return store(to, value);
  // A copy, or GCC puts the vector on the stack on the usual path too.
  T lanes[kLanes];
  static_assert(sizeof lanes == sizeof value);
  store(lanes, value);
  asm volatile("" : "+m"(lanes));
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

INLINE Words widen_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  const auto* bytes = static_cast<const uint8_t*>(from);
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

// GCC widens a vector in two halves, unless it is told the instruction.
INLINE Words widen(Halves halves) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

INLINE Halves widen_to_high_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Halves)_mm256_cvtepu8_epi16(load<__m128i>(from)) << 8;
#elif defined(__AVX2__)
  return (Halves)_mm_cvtepu8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))) << 8;
#else
  return __builtin_convertvector(load<Bytes>(from), Halves) << 8;
#endif
}

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

#if defined(__AVX2__)
// To nearest, with ties to even.
INLINE Ints round_to_ints(Floats value) {
  Ints rounded;
  asm("vcvtps2dq %1, %0" : "=v"(rounded) : "v"(value));
  return rounded;
}

INLINE Words low_nibbles(Words words) {
  // A tile may leave no register for the mask, and GCC would rather spill a sum.
  static const Words kMask = Words{} + 0x0f0f0f0f;
  if constexpr (kLanes == 16) return words & kMask;
  asm("vpand %1, %0, %0" : "+x"(words) : "m"(kMask));
  return words;
}
#endif

template <class Vector, class Combine>
INLINE auto reduce(Vector value, const Combine& combine) {
  typedef decltype(+value[0]) Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &value, sizeof value);
  UNROLL for (int count = kLanes / 8; count > 0; count /= 2) {
    UNROLL for (int i = 0; i < count; ++i) quads[i] = combine(quads[i], quads[i + count]);
  }
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

INLINE float sum_lanes(Floats value) {
  return reduce(value, [](auto a, auto b) INLINE_LAMBDA { return a + b; });
}

INLINE float max_lanes(Floats value) {
  return reduce(value, [](auto a, auto b) INLINE_LAMBDA { return max(a, b); });
}

// e^x for x <= 88, to about two units in the last place. Exactly 0 below -87; NaN stays NaN.
INLINE Floats exp(Floats x) {
  constexpr float kRounder = 12582912.f + 127;  // leaves the biased exponent in the low bits
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats whole = shifted - kRounder;
  const Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = r * (1.f / 720) + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  return x < -87.f ? Floats{} : series * (Floats)((Words)shifted << 23);
}

// 2^x for x <= 0. Exactly 0 below -127; NaN stays NaN. A rough result is good to 1 in 10,000.
template <bool IsRough = false>
INLINE Floats exp2(Floats x) {
  constexpr float kRounder = 12582912.f + 127;
  x = max(splat(-127), x);
  const Floats shifted = x + kRounder;
  const Floats r = x - (shifted - kRounder);
  Floats series;
  if constexpr (IsRough) {
    series = (r * 0.0550085679f + 0.242210963f) * r + 0.693282967f;
  } else {
    series = (r * 0.00132647234f + 0.00967151833f) * r + 0.055507338f;
    series = (series * r + 0.24022242f) * r + 0.693146978f;
  }
  return (series * r + 1.f) * (Floats)((Words)shifted << 23);
}

INLINE Floats tanh(Floats x) { return 1.f - 2.f / (1.f + exp(min(splat(87), x + x))); }

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(min(splat(87), -x))); }

INLINE Floats silu(Floats x) { return x / (1.f + exp(min(splat(87), -x))); }

// 0.5 x (1 + tanh(z)) is x sigmoid(2 z), where z = sqrt(2 / pi) (x + 0.044715 x^3).
INLINE Floats gelu_tanh(Floats x) {
  return x / (1.f + exp(min(splat(87), x * (x * x * -0.0713548163f - 1.59576912f))));
}

}  // namespace
}  // namespace plimsoll
