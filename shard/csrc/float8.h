// 8-bit floats, as a format like those of formats.h. They are stored in pairs, as bfloat16 is.
#pragma once

#include "formats.h"

namespace plimsoll {
namespace {

// Each type is read by way of float16, whose conversion is quick for subnormal numbers too.
struct E4M3 {
  static constexpr int kMantissa = 3, kBias = 7;
  static constexpr float kLargest = 448, kGain = 0x1p-8f;

  static INLINE Halves high_byte_to_float16(Halves pairs) {
    return (Halves)((SignedHalves)pairs >> 1) & 0xbf80;
  }
};

struct E5M2 {
  static constexpr int kMantissa = 2, kBias = 15;
  static constexpr float kLargest = 57344, kGain = 1;

  static INLINE Halves high_byte_to_float16(Halves pairs) { return pairs & 0xff00; }
};

// `Base` is Float32 or BFloat16, which gives the activations and the arithmetic.
template <class Base, class Type>
struct Float8 : Base {
  using Stored = uint8_t;
  using Pairs = Halves;
  static constexpr int kPack = 2, kParts = 2 / Base::kPack;
  static constexpr float kGain = Base::kPack == 2 ? 1 : Type::kGain;

  static INLINE typename Base::Operand columns(const Stored* from, int part) {
    return decode(load<Halves>(from), part);
  }

  static INLINE typename Base::Operand decode(Halves pairs, [[maybe_unused]] int part) {
    if constexpr (Base::kPack == 1) {
      return from_float16(Type::high_byte_to_float16(part == 0 ? pairs << 8 : pairs));
    } else {
#if defined(__AVX512BF16__)
      typedef uint16_t Wide __attribute__((vector_size(64)));
      constexpr uint16_t kShift = 7 - Type::kMantissa, kMagnitude = 0x7f << kShift;
      constexpr uint16_t kExponent = 0x7f >> Type::kMantissa << Type::kMantissa;
      const __m512i codes = _mm512_cvtepi8_epi16((__m256i)pairs);
      const Wide normal = ((Wide)codes << kShift & kMagnitude) + ((127 - Type::kBias) << 7);
      // The dot product takes subnormal numbers for zero, so those come from a table.
      static constexpr Wide kSubnormals = {subnormal(0), subnormal(1), subnormal(2), subnormal(3),
                                           subnormal(4), subnormal(5), subnormal(6), subnormal(7)};
      const __mmask32 is_subnormal = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(kExponent));
      const Wide magnitude = (Wide)_mm512_mask_permutexvar_epi16((__m512i)normal, is_subnormal,
                                                                 codes, (__m512i)kSubnormals);
      return (typename Base::Operand)(magnitude | ((Wide)codes & 0x8000));
#endif
    }
  }

  static INLINE Bytes narrow(Floats value) {
    const Words magnitude = round_magnitude<Type::kMantissa, Type::kBias>(value, Type::kLargest);
    return __builtin_convertvector(magnitude | ((Words)value >> 24 & 0x80), Bytes);
  }

 private:
  // The bfloat16 of the code whose exponent bits are 0.
  static constexpr uint16_t subnormal(int mantissa) {
    if (mantissa == 0) return 0;
    const int top = mantissa >= 4 ? 2 : mantissa >= 2 ? 1 : 0;
    const int exponent = 127 + 1 - Type::kBias - Type::kMantissa + top;
    return exponent << 7 | (mantissa << (7 - top) & 0x7f);
  }
};

}  // namespace
}  // namespace plimsoll
