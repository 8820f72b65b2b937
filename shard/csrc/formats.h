// The number formats of weights and cache. Each says how a vector of stored columns is read and
// multiplied by an activation; sums are always float32.
#pragma once

#include "simd.h"

namespace plimsoll {
namespace {

struct Float32;

struct FloatActivations {
  using Unpacked = Float32;  // what quantized weights are turned into
  using Activation = float;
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
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    const Words bits = __builtin_convertvector(load<Halves>(from), Words);
    const Words magnitude = bits & 0x7fff;
    const Floats normal = (Floats)((magnitude << 13) + (112 << 23));
    const Floats tiny = __builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f;
    return (Floats)((Words)((Ints)magnitude < 0x400 ? tiny : normal) | (bits & 0x8000) << 16);
#endif
  }

  // Saturates, since one infinity in the cache would turn all that attends to it into NaN.
  static INLINE Halves narrow(Floats value) {
    const Floats magnitude = min((Floats)((Words)value & 0x7fffffff), splat(65504));
    const Words bits = (Words)magnitude;
    const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    const Words tiny = (Words)(magnitude + 0.5f) - 0x3f000000;  // the addition does the rounding
    const Words sign = (Words)value >> 16 & 0x8000;
    return __builtin_convertvector((magnitude < 0x1p-14f ? tiny : normal) | sign, Halves);
  }

  static INLINE float widen(Stored value) {
    const Stored padded[kLanes] = {value};
    return columns(padded, 0)[0];
  }
};

struct BFloat16Storage {
  using Stored = uint16_t;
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
  using Operand = __m512bh;
  static constexpr int kParts = 1;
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
    Words pairs = load<Words>(from);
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
