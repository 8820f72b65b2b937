// The number formats of weights and cache. Each says how a vector of stored columns is read and
// multiplied by an activation; sums are always float32.
#pragma once

#include "simd.h"

namespace plimsoll {
namespace {

INLINE Floats from_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Words bits = widen(halves), magnitude = bits & 0x7fff;
  const Floats normal = (Floats)((magnitude << 13) + (112 << 23));
  const Floats tiny = __builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f;
  return (Floats)((Words)((Ints)magnitude < 0x400 ? tiny : normal) | (bits & 0x8000) << 16);
#endif
}

// The bits, without the sign, of the nearest number in a smaller type of float.
// It saturates, since one infinity in the cache would turn all that attends to it into NaN.
template <int Mantissa, int Bias>
INLINE Words round_magnitude(Floats value, float largest) {
  constexpr int kDropped = 23 - Mantissa;
  const Floats magnitude = min((Floats)((Words)value & 0x7fffffff), splat(largest));
  const Words bits = (Words)magnitude, half = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  const Words normal = (bits - ((127 - Bias) << 23) + half) >> kDropped;
  // The last place of this float is the type's least subnormal, so the addition does the rounding.
  const Words rounder = Words{} + ((128 - Bias + kDropped) << 23);
  const Words tiny = (Words)(magnitude + (Floats)rounder) - rounder;
  return (Ints)bits < (128 - Bias) << 23 ? tiny : normal;
}

struct Float32;

struct FloatActivations {
  using Unpacked = Float32;  // what quantized weights are turned into
  using Activation = float;
  static constexpr float kGain = 1;  // what `columns` gives for a stored 1
  using Operand = Floats;
  static INLINE Operand broadcast(const float* from) { return splat(*from); }
  static INLINE Floats multiply_add(Floats sum, Operand a, Operand b) {
#if defined(__AVX2__)
    // Left to choose the instruction and the order, GCC spills one of the sums to memory.
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b) : "memory");
    return sum;
#else
    return sum + a * b;
#endif
  }
  static INLINE Floats to_activations(Floats value) { return value; }
};

struct Float32 : FloatActivations {
  using Stored = float;
  static constexpr int kPack = 1;   // inputs interleaved in each column
  static constexpr int kParts = 1;  // multiplications that one pack takes
  static INLINE Operand columns(const Stored* from, int) { return load(from); }
  static INLINE Floats narrow(Floats value) { return value; }
  static INLINE float widen(Stored value) { return value; }
};

struct Float16 : FloatActivations {
  using Stored = uint16_t;
  static constexpr int kPack = 1, kParts = 1;

  static INLINE Operand columns(const Stored* from, int) {
    return from_float16(load<Halves>(from));
  }

  static INLINE Halves narrow(Floats value) {
    const Words sign = (Words)value >> 16 & 0x8000;
    return __builtin_convertvector(round_magnitude<10, 15>(value, 65504) | sign, Halves);
  }

  static INLINE float widen(Stored value) {
    const Stored padded[kLanes] = {value};
    return columns(padded, 0)[0];
  }
};

struct BFloat16Storage {
  using Stored = uint16_t;
  using Pairs = Words;  // a pack in each lane
  static constexpr int kPack = 2;

  static INLINE Halves narrow(Floats value) {
#if defined(__AVX512BF16__)
    return (Halves)_mm512_cvtneps_pbh(value);
#else
    const Words bits = (Words)value;
    const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? rounded : Words{} + 0x7fc0, Halves);
#endif
  }

  static INLINE float widen(Stored value) {
    const uint32_t bits = uint32_t{value} << 16;
    return load<float>(&bits);
  }
};

#if defined(__AVX512BF16__)
struct BFloat16 : BFloat16Storage {
  using Unpacked = BFloat16;
  using Activation = uint16_t;
  static constexpr float kGain = 1;
  using Operand = __m512bh;
  static constexpr int kParts = 1;
  static INLINE Operand operand(Words pairs, int) { return (Operand)pairs; }
  static INLINE Operand columns(const Stored* from, int) { return load<Operand>(from); }
  static INLINE Operand broadcast(const Activation* from) {
    return (Operand)_mm512_set1_epi32(load<int32_t>(from));
  }
  static INLINE Floats multiply_add(Floats sum, Operand a, Operand b) {
    return _mm512_dpbf16_ps(sum, a, b);
  }
  static INLINE Halves to_activations(Floats value) { return narrow(value); }
};
#else
struct BFloat16 : BFloat16Storage, FloatActivations {
  static constexpr int kParts = 2;
  static INLINE Operand columns(const Stored* from, int part) {
    return operand(load<Words>(from), part);
  }
  static INLINE Operand operand(Words pairs, int part) {
    if (part == 0) return (Floats)(pairs << 16);
#if defined(__AVX2__) && !defined(__AVX512F__)
    // A tile leaves no register for the mask, and GCC would rather spill a sum.
    static const Words kHighHalves = Words{} + 0xffff0000;
    asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kHighHalves));
    return (Floats)pairs;
#else
    return (Floats)(pairs & 0xffff0000);
#endif
  }
};
#endif

}  // namespace
}  // namespace plimsoll
