// How each kind of quantized code becomes a matmul's operand. Every value is exact in bfloat16.
//
// A line is the codes of kInputs consecutive inputs in each column. A `Codes` reads a vector's
// worth of columns in one group: `unpack(line, index)` gives the pack of inputs that starts at
// `index`. They come out kGain times too large where that saves an instruction.
#pragma once

#include "float8.h"
#include "kernels.h"

namespace plimsoll {
namespace {

// The byte at `index` of the eight codes of a word, as the word's highest byte, and so signed.
#if defined(__AVX2__) && !defined(__AVX512F__)
INLINE Floats highest_byte(__m256i bytes, int index) {
  const uint32_t place = index % 2 * 2 + index / 4;
  constexpr Words kFirst = Words{0, 4, 8, 12, 0, 4, 8, 12} << 24 | 0x808080;
  static constexpr Words kChoices[4] = {kFirst, kFirst + (1 << 24), kFirst + (2 << 24),
                                        kFirst + (3 << 24)};
  Ints highest;
  // Left to itself, GCC does all of these first, and spills the results.
  asm volatile("vpshufb %2, %1, %0" : "=x"(highest) : "x"(bytes), "m"(kChoices[place]));
  return __builtin_convertvector(highest, Floats);
}
#endif

// The four of a word's eight codes that share their place in a byte with code `index`.
INLINE Words nibbles(Words words, int index) { return words >> index / 2 % 2 * 4 & 0x0f0f0f0f; }

// Code `index` in the lowest bits of each word, and the next one in those of its high half.
template <int Bits>
INLINE Words shift_down(Words words, int index) {
  return words >> (index % 2 * 16 + index / 2 * Bits);
}

// For float32 activations. Where they are bfloat16, integer.h multiplies these codes.
template <int Bits>
class IntegerCodes {
  // A way that subtracts the zero point from four codes at once, as bytes.
  static constexpr bool kIsShuffled = kLanes == 8 && Bits == 4;

 public:
  using Line = Words;
  static constexpr int kBits = Bits, kInputs = 32 / Bits;
  static constexpr float kGain = kIsShuffled ? 0x1p24f : 1;

  IntegerCodes() = default;

  INLINE explicit IntegerCodes(const char* zero_points, int column) {
    constexpr Words kMiddle = Words{} + (1 << (Bits - 1));
    const Words points = zero_points ? widen_bytes(zero_points + column) : kMiddle;
    zeros_ = kIsShuffled ? points * 0x01010101 : points | kWhole;
  }

  INLINE Floats unpack(Words words, int index) const {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kIsShuffled) {
      return highest_byte(_mm256_sub_epi8((__m256i)nibbles(words, index), (__m256i)zeros_), index);
    }
#endif
    const Words code = shift_down<Bits>(words, index) & ((1 << Bits) - 1);
    return (Floats)(code | kWhole) - (Floats)zeros_;
  }

 private:
  static constexpr uint32_t kWhole = 0x4b000000;  // 2^23, whose lowest bit counts 1

  Words zeros_;
};

// e2m1. Twice its values are whole numbers.
template <class F>
struct Fp4Codes {
  using Line = Words;
  static constexpr int kBits = 4, kInputs = 8;
  static constexpr float kGain = kLanes == 8 ? 0x1p25f : 2;

  Fp4Codes() = default;
  INLINE Fp4Codes(const char*, int) {}

  INLINE typename F::Operand unpack(Words words, int index) const {
#if defined(__AVX512F__)
    const __m512i places = (__m512i)shift_down<4>(words, index);
    if constexpr (F::kPack == 2) {
      // Twice over, since a look-up reads five bits.
      static constexpr uint16_t kValues[32] = {
          0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40c0, 0x4100, 0x4140, 0x8000, 0xbf80, 0xc000,
          0xc040, 0xc080, 0xc0c0, 0xc100, 0xc140, 0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40c0,
          0x4100, 0x4140, 0x8000, 0xbf80, 0xc000, 0xc040, 0xc080, 0xc0c0, 0xc100, 0xc140};
      return (typename F::Operand)_mm512_permutexvar_epi16(places, load<__m512i>(kValues));
    } else {
      constexpr Floats kValues = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
      return _mm512_maskz_permutexvar_ps(0xffff, places, kValues);
    }
#elif defined(__AVX2__)
    const __m256i values = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
    return highest_byte(_mm256_shuffle_epi8(values, (__m256i)nibbles(words, index)), index);
#else
    const Words code = shift_down<4>(words, index);
    const Floats low = __builtin_convertvector((Ints)(code & 7), Floats);
    const Floats magnitude = max(low, max(2 * low - 4, 4 * low - 16));
    return (Floats)((Words)magnitude | (code & 8) << 28);
#endif
  }
};

template <class F>
struct Fp8Codes {
  using Decoder = Float8<F, E4M3>;
  using Line = Halves;
  static constexpr int kBits = 8, kInputs = 2;
  static constexpr float kGain = Decoder::kGain;

  Fp8Codes() = default;
  INLINE Fp8Codes(const char*, int) {}

  INLINE typename F::Operand unpack(Halves pairs, int index) const {
    return Decoder::decode(pairs, index);
  }
};

inline int scale_bytes(ScaleType type) {
  if (type == ScaleType::float32) return 4;
  return type == ScaleType::float16 || type == ScaleType::bfloat16 ? 2 : 1;
}

INLINE Floats load_scales(const char* scales, ScaleType type, int column) {
  switch (type) {
    case ScaleType::float16:
      return from_float16(load<Halves>(scales + 2 * column));
    case ScaleType::bfloat16:
      return (Floats)(widen(load<Halves>(scales + 2 * column)) << 16);
    case ScaleType::float8_e4m3fn:
      return from_float16(E4M3::high_byte_to_float16(widen_to_high_bytes(scales + column))) * 256;
    case ScaleType::float8_e8m0fnu:
      return (Floats)(widen_bytes(scales + column) << 23);
    default:
      return load(scales + 4 * column);
  }
}

// Those of several vectors, for one choice of type.
template <int Vectors>
INLINE void load_scales(const char* scales, ScaleType type, int column, Floats* out) {
  const auto read = [&](ScaleType known) INLINE_LAMBDA {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      out[v] = load_scales(scales, known, column + v * kLanes);
    }
  };
  if (type == ScaleType::bfloat16) return read(ScaleType::bfloat16);
  if (type == ScaleType::float16) return read(ScaleType::float16);
  if (type == ScaleType::float32) return read(ScaleType::float32);
  read(type);
}

}  // namespace
}  // namespace plimsoll
