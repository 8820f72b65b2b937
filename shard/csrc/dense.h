// The GEMM for floating-point weights: some rows of input times one panel.
//
// A pack is the F::kPack consecutive inputs whose weights are interleaved in each column.
#pragma once

#include "tile.h"

namespace plimsoll {
namespace {

// A panel is split along K into blocks that stay in the L1 cache for all of a task's rows.
constexpr int kKBlockBytes = 16 * 1024;
// How far ahead weights are fetched where they are used only once.
constexpr int kPrefetchBytes = 4096;

template <class F>
constexpr int kKBlock = kKBlockBytes / (kPanel * sizeof(typename F::Activation));

template <class F>
constexpr int kPackElements = kPanel * F::kPack;
template <class F>
constexpr int kPackBytes = kPackElements<F> * sizeof(typename F::Stored);

// The columns of the tallest tile.
constexpr int kStrip = tile_vectors(kMaxTileRows) * kLanes;

// Adds `Rows` rows of input, times a K block of `Width` columns, to `sums`. It advances `ahead`
// once for each pack of a whole panel's width.
template <class F, int Width, int Rows, int PrefetchLines>
__attribute__((noinline)) void microkernel(const typename F::Activation* input, int64_t stride,
                                           const typename F::Stored* block, int packs,
                                           bool is_first, float* sums, Prefetcher& ahead) {
  constexpr int kVectors = min(tile_vectors(Rows), Width / kLanes);
  constexpr int kPacksAtOnce = kPanel / (kVectors * kLanes);
  Prefetcher prefetcher = ahead;
  for (int column = 0; column < Width; column += kVectors * kLanes) {
    Tile<F, Rows, kVectors> tile;
    is_first ? tile.clear() : tile.read(sums + column, kPanel);
    const auto add = [&](int64_t p) INLINE_LAMBDA {
      tile.add(input + p * F::kPack, stride, [&](int v) INLINE_LAMBDA {
        return block + (p * Width + column + v * kLanes) * F::kPack;
      });
    };
    int64_t p = 0;
    for (; p + kPacksAtOnce <= packs; p += kPacksAtOnce) {
      prefetcher.advance<PrefetchLines>();
      UNROLL for (int i = 0; i < kPacksAtOnce; ++i) add(p + i);
    }
    for (; p < packs; ++p) add(p);
    tile.write(sums + column, kPanel);
  }
  ahead = prefetcher;
}

// All rows, times `count` packs of a K block. The tiles share the prefetching of `ahead`.
template <class F, int Width>
void matmul_block(const typename F::Activation* input, int64_t stride, int rows,
                  const typename F::Stored* block, int count, bool is_first, float* sums,
                  Prefetcher& ahead) {
  for_each_tile(rows, [&](auto height, int row) {
    constexpr int kRows = decltype(height)::value;
    const auto kernel = ahead.stride > 128  ? microkernel<F, Width, kRows, 4>
                        : ahead.stride > 64 ? microkernel<F, Width, kRows, 2>
                                            : microkernel<F, Width, kRows, 1>;
    kernel(input + row * stride, stride, block, count, is_first, sums + row * kPanel, ahead);
  });
}

// For several tiles, converting the weights to float32 once costs less than doing so in each. A K
// block is then one tile wide and so all the longer, which gives each tile long runs of input.
// `lines` walks through the panel.
template <class F, class Lines>
void matmul_widened(Lines lines, int packs, const float* input, int64_t stride, int rows,
                    float* sums) {
  constexpr int kBlockInputs = kKBlockBytes / (kStrip * sizeof(float));
  constexpr int kBlockPacks = kBlockInputs / F::kPack;
  const int share = ceil_div(Lines::kBytes / F::kPack, ceil_div(rows, kMaxTileRows));
  alignas(64) float widened[kBlockInputs * kStrip];
  for (int first = 0; first < packs; first += kBlockPacks, input += kBlockInputs) {
    const int count = min(kBlockPacks, packs - first);
    const Lines block = lines;
    Prefetcher ahead{block.address() + kBlockPacks * Lines::kBytes, share};
    for (int column = 0; column < kPanel; column += kStrip) {
      lines = block;
      lines.widen(count, column, widened);
      matmul_block<Float32, kStrip>(input, stride, rows, widened, count * F::kPack, first == 0,
                                    sums + column, ahead);
    }
  }
}

template <class F>
struct DenseLines {
  static constexpr int kBytes = kPackBytes<F>;

  const char* address() const { return reinterpret_cast<const char*>(at); }

  // Writes kStrip columns of the next `count` lines as floats.
  INLINE void widen(int count, int column, float* to) {
    for (int p = 0; p < count; ++p, at += kPackElements<F>) {
      UNROLL for (int part = 0; part < F::kParts; ++part, to += kStrip) {
        UNROLL for (int i = 0; i < kStrip; i += kLanes) {
          store(to + i, F::columns(at + (column + i) * F::kPack, part));
        }
      }
    }
  }

  const typename F::Stored* at;
};

// Leaves a row of kPanel in `sums` for each row of input.
template <class F>
void matmul_dense(const Weights& weights, int panel, const typename F::Activation* input,
                  int64_t stride, int rows, float* sums) {
  constexpr int kBlockPacks = kKBlock<F> / F::kPack;
  const int packs = ceil_div(weights.k, F::kPack);
  const int tiles = ceil_div(rows, kMaxTileRows);
  const auto* start = static_cast<const typename F::Stored*>(weights.panels) +
                      int64_t{panel} * packs * kPackElements<F>;
  if constexpr (sizeof(typename F::Stored) < sizeof(typename F::Activation)) {
    if (tiles > 1) return matmul_widened<F>(DenseLines<F>{start}, packs, input, stride, rows, sums);
  }

  // The next K block is prefetched, unless one pass over this one is all that it takes.
  const bool streams = tiles == 1 && tile_vectors(rows) * kLanes == kPanel;
  const int distance = streams ? kPrefetchBytes : kBlockPacks * kPackBytes<F>;
  for (int p = 0; p < packs; p += kBlockPacks, input += kKBlock<F>) {
    const typename F::Stored* block = start + int64_t{p} * kPackElements<F>;
    Prefetcher ahead{reinterpret_cast<const char*>(block) + distance,
                     ceil_div(kPackBytes<F>, tiles)};
    matmul_block<F, kPanel>(input, stride, rows, block, min(kBlockPacks, packs - p), p == 0,
                            sums, ahead);
  }
}

}  // namespace
}  // namespace plimsoll
