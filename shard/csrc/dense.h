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
constexpr int kPieceDepth = kPieceBytes / (kPanel * sizeof(typename F::Activation));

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

// `count` groups of a piece, times all rows. The tiles share the loading of `ahead` between them.
template <class F>
void multiply_tiles(const typename F::Activation* input, int64_t stride, int rows,
                    const typename F::Stored* piece, int count, bool is_first, float* sums,
                    Prefetcher ahead) {
  for_each_tile(rows, [&](auto height, int row) {
    constexpr int kRows = decltype(height)::value;
    const auto multiply = ahead.stride > 128  ? multiply_piece<F, kRows, 4>
                          : ahead.stride > 64 ? multiply_piece<F, kRows, 2>
                                              : multiply_piece<F, kRows, 1>;
    multiply(input + row * stride, stride, piece, count, is_first, sums + row * kPanel, ahead);
  });
}

// Writes `groups` of a piece as float32.
template <class F>
void widen_piece(const typename F::Stored* piece, int groups, float* widened) {
  for (int g = 0; g < groups; ++g, piece += kGroupElements<F>) {
    UNROLL for (int part = 0; part < F::kParts; ++part, widened += kPanel) {
      for (int i = 0; i < kPanel; i += kLanes) {
        store(widened + i, F::columns(piece + i * F::kPack, part));
      }
    }
  }
}

// Leaves a row of kPanel in `sums` for each row of input.
template <class F>
void multiply_dense(const Weights& weights, int panel, const typename F::Activation* input,
                    int64_t stride, int rows, float* sums) {
  constexpr int kPieceGroups = kPieceDepth<F> / F::kPack;
  const int groups = ceil_div(weights.depth, F::kPack);
  const int tiles = ceil_div(rows, kMaxTileRows);
  const auto* start = static_cast<const typename F::Stored*>(weights.panels) +
                      int64_t{panel} * groups * kGroupElements<F>;

  for (int g = 0; g < groups; g += kPieceGroups, input += kPieceDepth<F>) {
    const typename F::Stored* piece = start + int64_t{g} * kGroupElements<F>;
    const int count = min(kPieceGroups, groups - g);
    // The next piece is loaded meanwhile. A lone tile only streams.
    const int distance = tiles == 1 ? kStreamAhead : kPieceGroups * kGroupBytes<F>;
    const char* next = reinterpret_cast<const char*>(piece) + distance;
    if constexpr (sizeof(typename F::Stored) < sizeof(typename F::Activation)) {
      if (tiles > 1) {  // converting the weights once then costs less than doing so in each
        alignas(64) float widened[kPieceDepth<F> * kPanel];
        widen_piece<F>(piece, count, widened);
        multiply_tiles<Float32>(input, stride, rows, widened, count * F::kPack, g == 0, sums,
                                {next, ceil_div(kGroupBytes<F> / F::kPack, tiles)});
        continue;
      }
    }
    multiply_tiles<F>(input, stride, rows, piece, count, g == 0, sums,
                      {next, ceil_div(kGroupBytes<F>, tiles)});
  }
}

}  // namespace
}  // namespace plimsoll
