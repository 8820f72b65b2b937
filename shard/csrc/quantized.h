// The GEMM for quantized weights and float activations: some rows of input times one panel.
//
// The matmul runs on the codes' own values, and each K block of a group is scaled afterwards, in
// float32. A few rows unpack the codes in registers, and more rows share a block unpacked in the L1
// cache, to the same bits.
#pragma once

#include "codes.h"
#include "dense.h"
#include "k_blocks.h"

namespace plimsoll {
namespace {

// Up to this many rows unpack the codes in registers.
constexpr int kDirectRows = kAccumulators / 4;

template <class C>
constexpr int kUnitBytes = C::kInputs * C::kBits / 8;

template <class C, class F, int Rows, int Vectors>
INLINE void add_scaled(const Tile<F, Rows, Vectors>& tile, const KBlock& block, int column,
                       float* sums) {
  UNROLL for (int v = 0; v < Vectors; ++v, column += kLanes) {
    const Floats scale = load_scales(block.scales, block.scale_type, column) / C::kGain;
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* sum = sums + r * kPanel + column;
      store(sum, Float32::multiply_add(load(sum), tile.sums[r][v], scale));
    }
  }
}

template <class F, class C, int Rows>
INLINE void microkernel_packed(const KBlock& block, const typename F::Activation* input,
                               int64_t stride, float* sums) {
  using Line = typename C::Line;
  constexpr int kVectors = Rows > 1 && kAccumulators < 24 ? 2 : 4, kWidth = kVectors * kLanes;
  // In the order of memory, although each pass reads only a part of each line.
  Prefetcher ahead{block.lines + kPrefetchBytes, kVectors * sizeof(Line)};
  for (int column = 0; column < kPanel; column += kWidth) {
    C codes[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = C(block.zero_points, column + v * kLanes);
    Tile<F, Rows, kVectors> tile;
    tile.clear();
    const char* at = block.lines + column * kUnitBytes<C>;
    for (int i = 0; i < block.k; i += C::kInputs, at += kPanel * kUnitBytes<C>) {
      ahead.advance<ceil_div(kVectors * sizeof(Line), 64)>();
      Line line[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) line[v] = load<Line>(at + v * sizeof(Line));
      UNROLL for (int j = 0; j < C::kInputs; j += F::kPack) {
        tile.add_operands(input + i + j, stride,
                          [&](int v) INLINE_LAMBDA { return codes[v].unpack(line[v], j); });
      }
    }
    add_scaled<C>(tile, block, column, sums);
  }
}

// Writes the block as that of a dense panel.
template <class F, class C>
void unpack_block(const KBlock& block, typename F::Stored* unpacked) {
  for (int column = 0; column < kPanel; column += kLanes) {
    const C codes(block.zero_points, column);
    const char* at = block.lines + column * kUnitBytes<C>;
    typename F::Stored* to = unpacked + column * F::kPack;
    for (int i = 0, k = block.k; i < k; i += C::kInputs, at += kPanel * kUnitBytes<C>) {
      const auto line = load<typename C::Line>(at);
      UNROLL for (int j = 0; j < C::kInputs; j += F::kPack) {
        store(to + (i + j) * kPanel, codes.unpack(line, j));
      }
    }
  }
}

template <class F, class C, int Rows>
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
    add_scaled<C>(tile, block, column, sums);
  }
  ahead.next += ahead.stride * (block.k / F::kPack);
}

// Calls body(block, its first input).
template <class F, class C, class Body>
INLINE void for_each_k_block(const Weights& weights, int panel, const Body& body) {
  for (KBlocks<C::kBits, kKBlock<F>> blocks(weights, panel); blocks.first() < weights.k;) {
    const int first = blocks.first();
    const KBlock block = blocks.next();
    if (block.lines == block.scales + blocks.header_bytes()) {
      for (const char* at = block.scales; at < block.lines; at += 64) {
        __builtin_prefetch(at + kPrefetchBytes);
      }
    }
    body(block, first);
  }
}

// Leaves a row of kPanel in `sums` for each row of input.
template <class F, class C>
void matmul_quantized(const Weights& weights, int panel, const typename F::Activation* input,
                      int64_t stride, int rows, float* sums) {
  for (int i = 0; i < rows * kPanel; i += kLanes) store(sums + i, Floats{});
  if (rows <= kDirectRows) {
    return with_constant<kDirectRows>(rows, [&](auto height) {
      for_each_k_block<F, C>(weights, panel, [&](const KBlock& block, int first) INLINE_LAMBDA {
        microkernel_packed<F, C, decltype(height)::value>(block, input + first, stride, sums);
      });
    });
  }
  alignas(64) typename F::Stored unpacked[kKBlockBytes / sizeof(typename F::Stored)];
  const int share = ceil_div(kPanel * F::kPack * C::kBits / 8, ceil_div(rows, kMaxTileRows));
  for_each_k_block<F, C>(weights, panel, [&](const KBlock& block, int first) {
    unpack_block<F, C>(block, unpacked);
    Prefetcher ahead{block.lines + max(kPrefetchBytes, block.k * kPanel * C::kBits / 8), share};
    for_each_tile(rows, [&](auto height, int row) {
      microkernel_unpacked<F, C, decltype(height)::value>(
          block, unpacked, input + row * stride + first, stride, sums + row * kPanel, ahead);
    });
  });
}

}  // namespace
}  // namespace plimsoll
