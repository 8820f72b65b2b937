// The GEMM for integer weights and integer activations: some rows of input times one panel.
//
// A block's dot products are exact, in 32 bits. They are then scaled and added up in float32, in
// order of K, so a row's result does not depend on the tile that it is in.
#pragma once

#include "dense.h"
#include "integer_inputs.h"
#include "k_blocks.h"

#if defined(__AVX2__)
namespace plimsoll {
namespace {

// These are written in assembly so that GCC keeps their order, and the tile in registers.

INLINE Words broadcast_word(const void* from) {
  Words words;
  const auto& word = *static_cast<const Unaligned<int32_t>*>(from);
  asm volatile("vpbroadcastd %1, %0" : "=v"(words) : "m"(word));
  return words;
}

INLINE void add_byte_products(Ints& sum, Words codes, Words inputs) {
  if constexpr (kHasVnni) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs) : "memory");
  } else {  // as two 16-bit sums in each word
    Words pairs;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                 : "+v"(sum), "=&v"(pairs)
                 : "v"(codes), "v"(inputs)
                 : "memory");
  }
}

// The products of the 16-bit halves, added within each word.
INLINE Ints multiply_halves(Ints a, Ints b) {
  asm("vpmaddwd %1, %0, %0" : "+v"(a) : "vm"(b));
  return a;
}

constexpr Ints kPairsOfOnes = Ints{} + 0x00010001;

// The byte multiply wants one side unsigned, so the codes' signs move to the inputs.
INLINE void add_signed_products(Ints& sum, Words codes, Words magnitudes, Words inputs) {
  asm volatile("vpsignb %2, %1, %1; vpmaddubsw %1, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
               : "+x"(sum), "+&x"(inputs)
               : "x"(codes), "x"(magnitudes), "xm"(kPairsOfOnes)
               : "memory");
}

template <int Bits, bool HasZeroPoints, int Rows, int Vectors>
struct IntegerTile {
  static constexpr bool kHasHalves = Bits == 4 && !kHasVnni;
  Ints sums[Rows][Vectors];

  // One word of each column's codes, times the inputs that it covers.
  INLINE void add(const char* line, const char* input, int64_t stride) {
    const auto codes = [&](int v) INLINE_LAMBDA { return load<Words>(line + v * sizeof(Words)); };
    const auto inputs = [&](int r, int part) INLINE_LAMBDA {
      return broadcast_word(input + r * stride + 4 * part);
    };
    if constexpr (kCodeOffset<Bits> != 0) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Words centred = codes(v) ^ 0x80808080;
        Words magnitudes;
        asm("vpabsb %1, %0" : "=x"(magnitudes) : "x"(centred));
        UNROLL for (int r = 0; r < Rows; ++r) {
          add_signed_products(sums[r][v], centred, magnitudes, inputs(r, 0));
        }
      }
    } else {
      UNROLL for (int part = 0; part < 8 / Bits; ++part) {
        const auto unpack = [&](int v) INLINE_LAMBDA {
          return Bits == 8 ? codes(v) : low_nibbles(codes(v) >> 4 * part);
        };
        if constexpr (Rows == 1) {
          const Words left = inputs(0, part);
          UNROLL for (int v = 0; v < Vectors; ++v) add_byte_products(sums[0][v], unpack(v), left);
          continue;
        }
        Words right[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) right[v] = unpack(v);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Words left = inputs(r, part);
          UNROLL for (int v = 0; v < Vectors; ++v) add_byte_products(sums[r][v], right[v], left);
        }
      }
    }
  }

  // What a dot product starts from: kFloatBiasBits, less what the zero points take off.
  static INLINE Ints start(const KBlock& block, int column, const char* header) {
    const Ints given = Ints{} + load<int32_t>(header + offsetof(BlockHeader, start));
    if constexpr (!HasZeroPoints) return given;
    Ints points = (Ints)widen_bytes(block.zero_points + column);
    if constexpr (kCodeOffset<Bits> != 0) points = (points - kCodeOffset<Bits>) & 0xffff;
    return multiply_halves(given, points) + kFloatBiasBits;
  }

  INLINE void begin(const KBlock& block, int column, const char* headers, int64_t stride) {
    UNROLL for (int r = 0; r < Rows; ++r, headers += stride) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = kHasHalves ? Ints{} : start(block, column + v * kLanes, headers);
      }
    }
  }

  // Calls add_scaled(row, vector, the dot product times the input's scale, the weights' scale).
  template <class AddScaled>
  INLINE void end(const KBlock& block, int column, const char* headers, int64_t stride,
                  const Floats* stored_scales, const AddScaled& add_scaled) const {
    Floats scales[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) scales[v] = stored_scales[v];
    UNROLL for (int r = 0; r < Rows; ++r, headers += stride) {
      const Words scale = broadcast_word(headers + offsetof(BlockHeader, scale));
      const Words offset = broadcast_word(headers + offsetof(BlockHeader, offset));
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Ints dot = sums[r][v];
        if constexpr (kHasHalves) {
          dot = multiply_halves(dot, kPairsOfOnes) + start(block, column + v * kLanes, headers);
        }
        asm volatile("vfmadd213ps %2, %1, %0" : "+v"(dot) : "v"(scale), "v"(offset));
        add_scaled(r, v, (Floats)dot, scales[v]);
      }
    }
  }
};

// With 32 registers, a tile has room for its float sums as well as its dot products.
constexpr bool kHoldsTotals = kAccumulators >= 24;
constexpr int integer_tile_vectors(int rows) { return tile_vectors(rows * (1 + kHoldsTotals)); }

// How far a matmul has come along K: in the weights, and in the first row of input.
template <int Bits>
struct Progress {
  KBlocks<Bits, kIntegerBlock<Bits>> blocks;
  const char* input;
};

// Adds `Rows` rows of input, times the blocks that start before input `end`, to `sums`. It advances
// `ahead` once for each line of the panel. Returns where it stopped.
template <int Bits, bool HasZeroPoints, int Rows, int PrefetchLines>
__attribute__((noinline)) Progress<Bits> microkernel_integer(const Progress<Bits>& from, int end,
                                                             int first_row, int64_t stride,
                                                             float* sums, Prefetcher& ahead) {
  constexpr int kVectors = integer_tile_vectors(Rows), kPasses = kPanel / (kVectors * kLanes);
  Prefetcher prefetcher{ahead.next, ceil_div(ahead.stride, kPasses)};
  for (int column = 0;; column += kVectors * kLanes) {
    auto blocks = from.blocks;
    const char* input = from.input + first_row * stride;
    Tile<Float32, Rows, kVectors> totals;
    if (blocks.first() == 0) {
      totals.clear();
      if constexpr (!kHoldsTotals) totals.write(sums + column, kPanel);
    } else if constexpr (kHoldsTotals) {
      totals.read(sums + column, kPanel);
    }
    while (blocks.first() < end) {
      const KBlock block = blocks.next();
      // This branches, so it comes before the dot products fill the registers.
      Floats scales[kVectors];
      load_scales<kVectors>(block.scales, block.scale_type, column, scales);
      asm volatile("" : "+m"(scales));
      IntegerTile<Bits, HasZeroPoints, Rows, kVectors> tile;
      tile.begin(block, column, input, stride);
      input += sizeof(BlockHeader);
      const char *line = block.lines + 4 * column, *stop = input + block.k;
      do {
        prefetcher.advance<ceil_div(PrefetchLines, kPasses)>();
        tile.add(line, input, stride);
        line += 4 * kPanel;
      } while ((input += 32 / Bits) != stop);
      // Left to itself, GCC keeps the address of each header and each sum through the loop above.
      const char* headers = stop - block.k - sizeof(BlockHeader);
      float* out = sums + column;
      asm volatile("" : "+r"(headers), "+r"(out));
      const auto add_scaled = [&](int r, int v, Floats dot, Floats scale) INLINE_LAMBDA {
        if constexpr (kHoldsTotals) {
          totals.sums[r][v] = Float32::multiply_add(totals.sums[r][v], dot, scale);
        } else {
          auto& total = *reinterpret_cast<Floats*>(out + r * kPanel + v * kLanes);
          asm volatile("vfmadd213ps %1, %2, %0; vmovups %0, %1"
                       : "+&v"(dot), "+m"(total)
                       : "v"(scale));
        }
      };
      tile.end(block, column, headers, stride, scales, add_scaled);
    }
    if constexpr (kHoldsTotals) totals.write(sums + column, kPanel);
    if (column + kVectors * kLanes < kPanel) continue;
    ahead.next = prefetcher.next;
    return {blocks, input - first_row * stride};
  }
}

// Leaves a row of kPanel in `sums` for each row that `quantize_row` has written.
template <int Bits, bool HasZeroPoints>
void matmul_integer(const Weights& weights, int panel, const char* input, int64_t stride, int rows,
                    float* sums) {
  constexpr int kLineInputs = 32 / Bits, kLineBytes = 4 * kPanel;
  const int tiles = ceil_div(rows, kMaxTileRows);
  const int lines = weights.k / kLineInputs;
  const int line_and_scales = ceil_div(quantized_panel_bytes<Bits>(weights), lines);
  const int share = ceil_div(line_and_scales, tiles);
  // Unless one pass is all that it takes, the panel goes by in parts that stay in the L1 cache.
  const bool streams = tiles == 1 && integer_tile_vectors(rows) * kLanes == kPanel;
  const int part = streams ? weights.k : kKBlockBytes / kLineBytes * kLineInputs;
  const int distance = streams ? kPrefetchBytes : part / kLineInputs * line_and_scales;
  for (Progress<Bits> at{{weights, panel}, input}; at.blocks.first() < weights.k;) {
    const Progress<Bits> from = at;
    const int end = min(weights.k, from.blocks.first() + part);
    Prefetcher ahead{from.blocks.address() + distance, share};
    for_each_tile(rows, [&](auto height, int row) {
      constexpr int kRows = decltype(height)::value;
      const auto kernel = share > 128 ? microkernel_integer<Bits, HasZeroPoints, kRows, 5>
                                      : microkernel_integer<Bits, HasZeroPoints, kRows, 2>;
      at = kernel(from, end, row, stride, sums + row * kPanel, ahead);
    });
  }
}

}  // namespace
}  // namespace plimsoll
#endif
