// Activations rounded to 8 bits, for the GEMM in integer.h.
//
// A row is cut into blocks, none of which crosses a group of the weights. Each block has its own
// scale, so an outlier costs only its neighbours their precision, and no row affects another.
#pragma once

#include "formats.h"
#include "kernels.h"

#if defined(__AVX2__)
namespace plimsoll {
namespace {

#if defined(__AVX512VNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// The most inputs in a block. Blocks of 128 are a little faster, but add four times the divergence.
// Without VNNI, 4-bit products are summed in 16 bits, which holds 32 of them.
template <int Bits>
constexpr int kIntegerBlock = Bits == 4 && !kHasVnni ? 32 : 64;

// The byte multiply saturates on unsigned 8-bit codes, so it takes them less this, with a sign.
template <int Bits>
constexpr int kCodeOffset = Bits == 8 && !kHasVnni ? 128 : 0;

// An integer below 2^22 that is added to these bits is added to this float. So a dot product that
// starts from them needs no conversion.
constexpr float kFloatBias = 0x1.8p23f;
constexpr int32_t kFloatBiasBits = 0x4b400000;

// A block is this header, and then a signed byte for each input.
struct BlockHeader {
  float scale;
  float offset;  // -kFloatBias * scale, exactly
  // kFloatBiasBits, less the zero point times the sum of the bytes. If each column has a zero point
  // of its own, just minus that sum.
  int32_t start;
};

template <int Bits>
int64_t integer_row_bytes(const Weights& weights) {
  int blocks = 0;
  for (int group = 0; group < weights.group_count; ++group) {
    blocks += ceil_div(weights.group_sizes[group], kIntegerBlock<Bits>);
  }
  // The last block is written in whole vectors.
  return round_up(weights.k + blocks * sizeof(BlockHeader) + kLanes, 64);
}

INLINE Floats load_floats(const float* from) { return load(from); }
INLINE Floats load_floats(const uint16_t* from) {
  return (Floats)(widen(load<Halves>(from)) << 16);
}

// Combines all lanes, and leaves the result in each. Unlike `reduce`, it stays in vector registers.
template <class Combine>
INLINE Words all_reduce_lanes(Words value, const Combine& combine) {
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    const Ints others = lane_numbers() ^ distance;
#if defined(__AVX512F__)
    const auto swapped = _mm512_maskz_permutexvar_epi32(0xffff, (__m512i)others, (__m512i)value);
#else
    const auto swapped = _mm256_permutevar8x32_epi32((__m256i)value, (__m256i)others);
#endif
    value = combine(value, (Words)swapped);
  }
  return value;
}

// As bytes, in the order in which a column's codes lie in the bytes of its words.
template <int Bits>
INLINE void store_bytes(char* to, Ints values) {
  const __m128i order =
      Bits == 4 ? _mm_setr_epi8(0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15)
                : _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
#if defined(__AVX512F__)
  store(to, _mm_shuffle_epi8(_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values), order));
#else
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                         _mm256_extracti128_si256((__m256i)values, 1));
  store(to, _mm_cvtsi128_si64(_mm_shuffle_epi8(_mm_packs_epi16(halves, halves), order)));
#endif
}

// Reads whole vectors, so any inputs past `count` must be zeros.
template <int Bits, class Activation>
INLINE void quantize_block(const Activation* from, int count, int zero_point, int bias, char* to) {
  // Compared as integers, a NaN is the largest. It reaches the output through the scale.
  Words largest = (Words)splat(1e-30f);
  for (int i = 0; i < count; i += kLanes) {
    largest = max(largest, (Words)load_floats(from + i) & 0x7fffffff);
  }
  largest = all_reduce_lanes(largest, [](Words a, Words b) INLINE_LAMBDA { return max(a, b); });
  // Without its last two bits, its product with kFloatBias is exact.
  const float scale = ((Floats)((Words)((Floats)largest * (1.f / 127)) & ~3u))[0];
  const float inverse = 1 / scale;
  Words sums{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints codes = round_to_ints(load_floats(from + i) * inverse);
    sums += (Words)codes;
    store_bytes<Bits>(to + sizeof(BlockHeader) + i, codes);
  }
  const uint32_t sum = all_reduce_lanes(sums, [](Words a, Words b) { return a + b; })[0];
  store(to, BlockHeader{scale, -kFloatBias * scale, static_cast<int32_t>(bias - zero_point * sum)});
}

template <int Bits, class Activation>
void quantize_row(const Weights& weights, const Activation* from, char* to) {
  constexpr int kBlock = kIntegerBlock<Bits>;
  const int zero_point = weights.has_zero_points ? 1 : (1 << (Bits - 1)) - kCodeOffset<Bits>;
  const int bias = weights.has_zero_points ? 0 : kFloatBiasBits;
  const int32_t* order = weights.permutation;
  for (int group = 0, first = 0; group < weights.group_count; ++group) {
    for (const int end = first + weights.group_sizes[group]; first < end;) {
      const int count = min(kBlock, end - first);
      if (order == nullptr && count == 32) {  // the usual sizes get their loops unrolled
        quantize_block<Bits>(from + first, 32, zero_point, bias, to);
      } else if (order == nullptr && count == 64) {
        quantize_block<Bits>(from + first, 64, zero_point, bias, to);
      } else {
        Activation gathered[kBlock] = {};
        for (int i = 0; i < count; ++i) {
          const int source = order ? order[first + i] : first + i;
          if (source >= 0) gathered[i] = from[source];
        }
        quantize_block<Bits>(gathered, count, zero_point, bias, to);
      }
      first += count;
      to += sizeof(BlockHeader) + count;
    }
  }
}

}  // namespace
}  // namespace plimsoll
#endif
