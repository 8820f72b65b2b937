// The GEMM for quantized weights: some rows of input times one panel.
//
// A code less its zero point is a small integer, which every format holds exactly. So the matmul
// runs on those, and each K block of a group is scaled afterwards, in float32. A few rows unpack
// the codes in registers, and more rows share a block unpacked in the L1 cache, to the same bits.
#pragma once

#include "dense.h"

namespace plimsoll {
namespace {

// Up to this many rows unpack the codes in registers.
constexpr int kDirectRows = kAccumulators / 4;
constexpr int kWordRowBytes = kPanel * sizeof(uint32_t);

// The codes of one group, in a vector's worth of columns.
template <class F, int Bits>
class Codes {
  // Two ways that subtract the zero point from four codes at once, as bytes.
  static constexpr bool kIsLookedUp = F::kPack == 2 && Bits == 4;
  static constexpr bool kIsShuffled = kLanes == 8 && Bits == 4;

 public:
  static constexpr float kOne = kIsShuffled ? 0x1p24f : 1;  // what 1 is unpacked to
  static constexpr int kPerWord = 32 / Bits;
  static constexpr int kZeroBytes = Bits / 4;

  Codes() = default;

  INLINE explicit Codes(const char* zeros) {
    if constexpr (kIsLookedUp || kIsShuffled) {
      zeros_ = widen_bytes(zeros) * 0x01010101;
    } else if constexpr (Bits == 4) {
      zeros_ = widen_bytes(zeros) | kWhole;
    } else {
      zeros_ = __builtin_convertvector(load<Halves>(zeros), Words) | kWhole;
    }
  }

  // The operand for the pack of inputs that starts at a word's code number `index`.
  INLINE typename F::Operand unpack(Words words, int index) const {
    if constexpr (kIsShuffled) {
#if defined(__AVX2__) && !defined(__AVX512F__)
      const Words nibbles = words >> index / 2 % 2 * 4 & 0x0f0f0f0f;
      const __m256i bytes = _mm256_sub_epi8((__m256i)nibbles, (__m256i)zeros_);
      // As a word's highest byte, it keeps its sign.
      const uint32_t place = index % 2 * 2 + index / 4;
      constexpr Words kFirst = Words{0, 4, 8, 12, 0, 4, 8, 12} << 24 | 0x808080;
      static constexpr Words kChoices[4] = {kFirst, kFirst + (1 << 24), kFirst + (2 << 24),
                                            kFirst + (3 << 24)};
      Ints highest;
      // Left to itself, GCC does all of these first, and spills the results.
      asm volatile("vpshufb %2, %1, %0" : "=x"(highest) : "x"(bytes), "m"(kChoices[place]));
      return __builtin_convertvector(highest, Floats);
#endif
    } else if constexpr (F::kPack == 1) {
      return centred(words, index);
    } else if constexpr (!kIsLookedUp) {
      const Words first = (Words)centred(words, index), second = (Words)centred(words, index + 1);
      return (typename F::Operand)(first >> 16 | second);
    } else {
#if defined(__AVX512BF16__)
      // The numbers from -16 to 15, by their lowest five bits, which is all that a look-up reads.
      static constexpr uint16_t kNumbers[32] = {
          0x0000, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0, 0x40e0, 0x4100, 0x4110, 0x4120,
          0x4130, 0x4140, 0x4150, 0x4160, 0x4170, 0xc180, 0xc170, 0xc160, 0xc150, 0xc140, 0xc130,
          0xc120, 0xc110, 0xc100, 0xc0e0, 0xc0c0, 0xc0a0, 0xc080, 0xc040, 0xc000, 0xbf80};
      const Words nibbles = words >> index / 2 % 2 * 4 & 0x0f0f0f0f;
      const Words bytes = (Words)_mm512_sub_epi8((__m512i)nibbles, (__m512i)zeros_);
      const __m512i places = (__m512i)(bytes >> index / 4 * 8);
      return (typename F::Operand)_mm512_permutexvar_epi16(places, load<__m512i>(kNumbers));
#endif
    }
  }

 private:
  static constexpr uint32_t kWhole = 0x4b000000;  // 2^23, whose lowest bit counts 1

  INLINE Floats centred(Words words, int index) const {
    const Words code = words >> (index % 2 * 16 + index / 2 * Bits) & ((1 << Bits) - 1);
    return (Floats)(code | kWhole) - (Floats)zeros_;
  }

  Words zeros_;
};

// Consecutive inputs of one group, at most kKBlock of them.
struct KBlock {
  const float* scales;
  const char* zeros;
  const char* words;
  int k;
};

template <int Bits, class F, int Rows, int Vectors>
INLINE void add_scaled(const Tile<F, Rows, Vectors>& tile, const float* scales, float* sums) {
  UNROLL for (int v = 0; v < Vectors; ++v) {
    const Floats scale = load(scales + v * kLanes) / Codes<F, Bits>::kOne;
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* sum = sums + r * kPanel + v * kLanes;
      store(sum, Float32::multiply_add(load(sum), tile.sums[r][v], scale));
    }
  }
}

template <class F, int Bits, int Rows>
INLINE void microkernel_packed(const KBlock& block, const typename F::Activation* input,
                               int64_t stride, float* sums) {
  using C = Codes<F, Bits>;
  constexpr int kVectors = Rows > 1 && kAccumulators < 24 ? 2 : 4, kWidth = kVectors * kLanes;
  // In the order of memory, although each pass reads only a part of each row of words.
  Prefetcher ahead{block.words + kPrefetchBytes, kVectors * sizeof(Words)};
  for (int column = 0; column < kPanel; column += kWidth) {
    C codes[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      codes[v] = C(block.zeros + (column + v * kLanes) * C::kZeroBytes);
    }
    Tile<F, Rows, kVectors> tile;
    tile.clear();
    const char* at = block.words + column * sizeof(uint32_t);
    for (int i = 0; i < block.k; i += C::kPerWord, at += kWordRowBytes) {
      ahead.advance<ceil_div(kVectors * sizeof(Words), 64)>();
      Words words[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) words[v] = load<Words>(at + v * sizeof(Words));
      UNROLL for (int j = 0; j < C::kPerWord; j += F::kPack) {
        tile.add_operands(input + i + j, stride,
                          [&](int v) INLINE_LAMBDA { return codes[v].unpack(words[v], j); });
      }
    }
    add_scaled<Bits>(tile, block.scales + column, sums + column);
  }
}

// Writes the block as that of a dense panel.
template <class F, int Bits>
void unpack_block(const KBlock& block, typename F::Stored* unpacked) {
  using C = Codes<F, Bits>;
  for (int column = 0; column < kPanel; column += kLanes) {
    const C codes(block.zeros + column * C::kZeroBytes);
    const char* at = block.words + column * sizeof(uint32_t);
    typename F::Stored* to = unpacked + column * F::kPack;
    for (int i = 0, k = block.k; i < k; i += C::kPerWord, at += kWordRowBytes) {
      const Words words = load<Words>(at);
      UNROLL for (int j = 0; j < C::kPerWord; j += F::kPack) {
        store(to + (i + j) * kPanel, codes.unpack(words, j));
      }
    }
  }
}

template <class F, int Bits, int Rows>
__attribute__((noinline)) void microkernel_unpacked(const KBlock& block,
                                                    const typename F::Stored* unpacked,
                                                    const typename F::Activation* input,
                                                    int64_t stride, float* sums,
                                                    Prefetcher& ahead) {
  constexpr int kVectors = tile_vectors(Rows);
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Prefetcher prefetcher = ahead;
    Tile<F, Rows, kVectors> tile;
    tile.clear();
    const typename F::Stored* weights = unpacked + column * F::kPack;
    for (int i = 0, k = block.k; i < k; i += F::kPack, weights += kPackElements<F>) {
      prefetcher.advance<F::kPack>();
      tile.add(input + i, stride,
               [&](int v) INLINE_LAMBDA { return weights + v * kLanes * F::kPack; });
    }
    add_scaled<Bits>(tile, block.scales + column, sums + column);
  }
  ahead.next += ahead.stride * (block.k / F::kPack);
}

// Calls body(block, its first input).
template <class F, int Bits, class Body>
INLINE void for_each_k_block(const Weights& weights, int panel, const Body& body) {
  constexpr int kScaleBytes = kPanel * sizeof(float), kInputBytes = kPanel * Bits / 8;
  constexpr int kHeaderBytes = kScaleBytes + kPanel * Codes<F, Bits>::kZeroBytes;
  const int64_t panel_bytes = weights.group_count * kHeaderBytes + weights.k * kInputBytes;
  const char* at = static_cast<const char*>(weights.panels) + panel * panel_bytes;
  for (int group = 0, first = 0; group < weights.group_count; ++group) {
    Prefetcher{at + kPrefetchBytes, 0}.advance<kHeaderBytes / 64>();
    KBlock block{reinterpret_cast<const float*>(at), at + kScaleBytes, nullptr, 0};
    at += kHeaderBytes;
    for (const int end = first + weights.group_sizes[group]; first < end; first += block.k) {
      block.words = at;
      block.k = min(kKBlock<F>, end - first);
      body(block, first);
      at += block.k * kInputBytes;
    }
  }
}

// Leaves a row of kPanel in `sums` for each row of input.
template <class F, int Bits>
void matmul_quantized(const Weights& weights, int panel, const typename F::Activation* input,
                      int64_t stride, int rows, float* sums) {
  for (int i = 0; i < rows * kPanel; i += kLanes) store(sums + i, Floats{});
  if (rows <= kDirectRows) {
    return with_constant<kDirectRows>(rows, [&](auto height) {
      for_each_k_block<F, Bits>(weights, panel, [&](const KBlock& block, int first) INLINE_LAMBDA {
        microkernel_packed<F, Bits, decltype(height)::value>(block, input + first, stride, sums);
      });
    });
  }
  alignas(64) typename F::Stored unpacked[kKBlockBytes / sizeof(typename F::Stored)];
  const int share = ceil_div(kPanel * F::kPack * Bits / 8, ceil_div(rows, kMaxTileRows));
  for_each_k_block<F, Bits>(weights, panel, [&](const KBlock& block, int first) {
    unpack_block<F, Bits>(block, unpacked);
    Prefetcher ahead{block.words + max(kPrefetchBytes, block.k * kPanel * Bits / 8), share};
    for_each_tile(rows, [&](auto height, int row) {
      microkernel_unpacked<F, Bits, decltype(height)::value>(
          block, unpacked, input + row * stride + first, stride, sums + row * kPanel, ahead);
    });
  });
}

}  // namespace
}  // namespace plimsoll
