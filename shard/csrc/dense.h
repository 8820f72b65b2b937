// A panel of floating-point weights, times some rows of input.
#pragma once

#include "tile.h"

namespace plimsoll {
namespace {

// A panel is worked through in pieces that stay in the first-level cache for all of a task's rows.
constexpr int kPieceBytes = 16 * 1024;
// How far ahead weights are fetched where they are used only once.
constexpr int kStreamAhead = 4096;

template <class F>
constexpr int kGroupElements = kPanel * F::kPack;
template <class F>
constexpr int kGroupBytes = kGroupElements<F> * sizeof(typename F::Stored);

// Adds one piece of a panel, times `Rows` rows of input, to `sums`.
template <class F, int Rows, int PrefetchLines>
__attribute__((noinline)) void multiply_piece(const typename F::Activation* input, int64_t stride,
                                              const typename F::Stored* piece, int groups,
                                              bool is_first, float* sums, Prefetcher& ahead) {
  constexpr int kVectors = tile_vectors(Rows);
  constexpr int kPasses = kPanel / (kVectors * kLanes);
  Prefetcher prefetcher{ahead.next, ahead.stride / kPasses};
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Tile<F, Rows, kVectors> tile;
    is_first ? tile.clear() : tile.read(sums + column, kPanel);
    const typename F::Stored* weights = piece + column * F::kPack;
    for (int g = 0; g < groups; ++g, weights += kGroupElements<F>) {
      prefetcher.advance<ceil_div(PrefetchLines, kPasses)>();
      tile.add(input + g * F::kPack, stride,
               [&](int v) INLINE_LAMBDA { return weights + v * kLanes * F::kPack; });
    }
    tile.write(sums + column, kPanel);
  }
  ahead.next += int64_t{ahead.stride} * groups;
}

// Leaves a row of kPanel in `sums` for each row of input.
template <class F>
void multiply_dense(const Weights& weights, int panel, const typename F::Activation* input,
                    int64_t stride, int rows, float* sums) {
  constexpr int kPieceGroups = kPieceBytes / kGroupBytes<F>;
  const int groups = ceil_div(weights.depth, F::kPack);
  const int tiles = ceil_div(rows, kMaxTileRows);
  const auto* start = static_cast<const typename F::Stored*>(weights.panels) +
                      int64_t{panel} * groups * kGroupElements<F>;

  for (int g = 0; g < groups; g += kPieceGroups) {
    const typename F::Stored* piece = start + int64_t{g} * kGroupElements<F>;
    const int count = min(kPieceGroups, groups - g);
    // The tiles share the loading of the next piece between them. A lone tile only streams.
    const int distance = tiles == 1 ? kStreamAhead : kPieceBytes;
    Prefetcher ahead{reinterpret_cast<const char*>(piece) + distance,
                     ceil_div(kGroupBytes<F>, tiles)};
    for_each_tile(rows, [&](auto height, int row) {
      constexpr int kRows = decltype(height)::value;
      const auto multiply = ahead.stride > 128  ? multiply_piece<F, kRows, 4>
                            : ahead.stride > 64 ? multiply_piece<F, kRows, 2>
                                                : multiply_piece<F, kRows, 1>;
      multiply(input + row * stride + g * F::kPack, stride, piece, count, g == 0,
               sums + row * kPanel, ahead);
    });
  }
}

}  // namespace
}  // namespace plimsoll
