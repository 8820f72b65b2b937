// bfloat16 weights held in 12 bits, without loss, and their GEMM. kernels.h gives the layout.
//
// They are expanded in registers to the very words that a dense panel has, and summed in the same
// order, so the results are the same bits. A decode step then reads a quarter fewer bytes.
#pragma once

#include "dense.h"

#if defined(__AVX2__)
namespace plimsoll {
namespace {

constexpr int kPlainLineBytes = 4 * kPanel, kCompressedLineBytes = 3 * kPanel;
constexpr int kLinesPerWord = 64;  // of the bits that mark plain lines

// The byte shuffles work within each 16 bytes of a vector.
#if defined(__AVX512F__)
INLINE Words repeat_table(const void* table) {
  return (Words)_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
}
INLINE Words look_up(Words table, Words indexes) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indexes);
}
INLINE void interleave(Words low, Words high, Words* out) {
  out[0] = (Words)_mm512_unpacklo_epi8((__m512i)low, (__m512i)high);
  out[1] = (Words)_mm512_unpackhi_epi8((__m512i)low, (__m512i)high);
}
INLINE Words deinterleave(Words first, Words second) {
  return (Words)_mm512_packus_epi16((__m512i)(first & 0x00ff00ff), (__m512i)(second & 0x00ff00ff));
}
#else
INLINE Words repeat_table(const void* table) {
  return (Words)_mm256_broadcastsi128_si256(load<__m128i>(table));
}
INLINE Words look_up(Words table, Words indexes) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indexes);
}
INLINE void interleave(Words low, Words high, Words* out) {
  out[0] = (Words)_mm256_unpacklo_epi8((__m256i)low, (__m256i)high);
  out[1] = (Words)_mm256_unpackhi_epi8((__m256i)low, (__m256i)high);
}
INLINE Words deinterleave(Words first, Words second) {
  return (Words)_mm256_packus_epi16((__m256i)(first & 0x00ff00ff), (__m256i)(second & 0x00ff00ff));
}
#endif

// Walks through the lines of one panel.
class CompressedLines {
 public:
  // A little more than a compressed line, so that prefetching keeps up over the plain ones.
  static constexpr int kBytes = kCompressedLineBytes + 4;

  CompressedLines(const Weights& weights, int panel)
      : header_(static_cast<const char*>(weights.panels) + weights.panel_offsets[panel]),
        at_(header_ + compressed_header_bytes(weights.k)) {}

  const char* address() const { return at_; }

  // Calls body(index from 0, the words of `Vectors` vectors from `column` on) for the next `count`
  // lines, which must not cross a multiple of kLinesPerWord.
  template <int Vectors, class Body>
  INLINE void read(int count, int column, const Body& body) {
    const Words table = repeat_table(header_);
    const char* word = header_ + kTableEntries + line_ / kLinesPerWord * sizeof(uint64_t);
    uint64_t plain = load<uint64_t>(word) >> line_ % kLinesPerWord;
    const int vector = column / kLanes;
    const char* at = at_;
    for (int64_t i = 0; i < count; ++i, plain >>= 1) {
      Words words[Vectors];
      if (__builtin_expect(plain & 1, 0)) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          words[v] = load<Words>(at + 4 * (column + v * kLanes));
        }
        at += kPlainLineBytes;
      } else {
        UNROLL for (int v = 0; v < Vectors; v += 2) {
          // Two vectors share one of low bytes, and four share one of indexes.
          const Words low = load<Words>(at + 2 * (column + v * kLanes));
          const Words both = load<Words>(at + 2 * kPanel + (vector + v) / 4 * sizeof(Words));
          const Words indexes = both >> (Vectors > 2 ? v : vector) / 2 % 2 * 4;
          interleave(low, look_up(table, low_nibbles(indexes)), words + v);
        }
        at += kCompressedLineBytes;
      }
      body(i, words);
    }
    at_ = at;
    line_ += count;
  }

  // Writes kStrip columns of the next `count` lines as floats.
  INLINE void widen(int count, int column, float* to) {
    const auto write = [&](int, const Words* words) INLINE_LAMBDA {
      UNROLL for (int part = 0; part < 2; ++part, to += kStrip) {
        UNROLL for (int v = 0; v < kStrip / kLanes; ++v) {
          store(to + v * kLanes, BFloat16::operand(words[v], part));
        }
      }
    };
    for (int step; count > 0; count -= step) {
      step = min(count, kLinesPerWord - line_ % kLinesPerWord);
      read<kStrip / kLanes>(step, column, write);
    }
  }

 private:
  const char *header_, *at_;
  int line_ = 0;
};

// Up to this many rows of a whole panel leave enough registers to expand the weights in.
constexpr int kExpandingRows = 4;

// Adds `Rows` rows of input, times the next `count` lines, to `sums`. With `Keeps`, it also writes
// those lines to `expanded` as a dense block. The multiplies leave the shuffle and store units
// idle, so that costs next to nothing.
template <int Rows, int PrefetchLines, bool Keeps>
__attribute__((noinline)) void microkernel_compressed(CompressedLines& lines, int count,
                                                      const BFloat16::Activation* input,
                                                      int64_t stride, bool is_first, float* sums,
                                                      Prefetcher& ahead, uint16_t* expanded) {
  constexpr int kVectors = 4 * Rows <= kAccumulators * 2 / 3 ? 4 : 2;
  constexpr int kPasses = kPanel / (kVectors * kLanes);
  Prefetcher prefetcher{ahead.next, ceil_div(ahead.stride, kPasses)};
  const CompressedLines start = lines;
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Tile<BFloat16, Rows, kVectors> tile;
    is_first ? tile.clear() : tile.read(sums + column, kPanel);
    lines = start;
    lines.read<kVectors>(count, column, [&](int64_t line, const Words* words) INLINE_LAMBDA {
      prefetcher.advance<ceil_div(PrefetchLines, kPasses)>();
      UNROLL for (int part = 0; part < BFloat16::kParts; ++part) {
        tile.add_operands(input + 2 * line + part, stride,
                          [&](int v) INLINE_LAMBDA { return BFloat16::operand(words[v], part); });
      }
      if constexpr (Keeps) {
        uint16_t* to = expanded + 2 * (line * kPanel + column);
        UNROLL for (int v = 0; v < kVectors; ++v) store(to + 2 * v * kLanes, words[v]);
      }
    });
    tile.write(sums + column, kPanel);
  }
  ahead.next = prefetcher.next;
}

// Leaves a row of kPanel in `sums` for each row of input.
template <class F>
void matmul_compressed(const Weights& weights, int panel, const typename F::Activation* input,
                       int64_t stride, int rows, float* sums) {
  constexpr int kBlockLines = kKBlockBytes / kPlainLineBytes;
  static_assert(kLinesPerWord % kBlockLines == 0);
  constexpr int kOneTile = kAccumulators >= 24 ? 6 : 5;
  CompressedLines lines(weights, panel);
  const int total = ceil_div(weights.k, 2);
  if (rows <= kOneTile) {
    const bool streams = rows <= kExpandingRows && kPanel == 4 * kLanes;
    const int distance = streams ? kPrefetchBytes : kBlockLines * lines.kBytes;
    for (int first = 0; first < total; first += kBlockLines) {
      Prefetcher ahead{lines.address() + distance, lines.kBytes};
      with_constant<kOneTile>(rows, [&](auto height) {
        microkernel_compressed<decltype(height)::value, 3, false>(
            lines, min(kBlockLines, total - first), input + 2 * first, stride, first == 0, sums,
            ahead, nullptr);
      });
    }
  } else if constexpr (F::kParts == 2) {
    matmul_widened<F>(lines, total, input, stride, rows, sums);
  } else {
    // The first tile expands each block, and the others find it in the L1 cache.
    alignas(64) uint16_t expanded[kKBlockBytes / sizeof(uint16_t)];
    const int other_rows = rows - kExpandingRows;
    const int share = ceil_div(lines.kBytes, 1 + ceil_div(other_rows, kMaxTileRows));
    for (int first = 0; first < total; first += kBlockLines, input += 2 * kBlockLines) {
      const int count = min(kBlockLines, total - first);
      Prefetcher ahead{lines.address() + kBlockLines * lines.kBytes, share};
      microkernel_compressed<kExpandingRows, 2, true>(lines, count, input, stride, first == 0,
                                                      sums, ahead, expanded);
      matmul_block<F, kPanel>(input + kExpandingRows * stride, stride, other_rows, expanded, count,
                              first == 0, sums + kExpandingRows * kPanel, ahead);
    }
  }
}

}  // namespace
}  // namespace plimsoll
#endif
