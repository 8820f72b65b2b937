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

// The columns of the tallest tile.
constexpr int kStrip = tile_vectors(kMaxTileRows) * kLanes;

// Adds a piece of `Width` columns, times `Rows` rows of input, to `sums`. It advances `ahead` once
// for each group of a whole panel's width.
template <class F, int Width, int Rows, int PrefetchLines>
__attribute__((noinline)) void multiply_piece(const typename F::Activation* input, int64_t stride,
                                              const typename F::Stored* piece, int groups,
                                              bool is_first, float* sums, Prefetcher& ahead) {
  constexpr int kVectors = min(tile_vectors(Rows), Width / kLanes);
  constexpr int kGroupsAtOnce = kPanel / (kVectors * kLanes);
  Prefetcher prefetcher = ahead;
  for (int column = 0; column < Width; column += kVectors * kLanes) {
    Tile<F, Rows, kVectors> tile;
    is_first ? tile.clear() : tile.read(sums + column, kPanel);
    const auto add = [&](int64_t g) INLINE_LAMBDA {
      tile.add(input + g * F::kPack, stride, [&](int v) INLINE_LAMBDA {
        return piece + (g * Width + column + v * kLanes) * F::kPack;
      });
    };
    int64_t g = 0;
    for (; g + kGroupsAtOnce <= groups; g += kGroupsAtOnce) {
      prefetcher.advance<PrefetchLines>();
      UNROLL for (int i = 0; i < kGroupsAtOnce; ++i) add(g + i);
    }
    for (; g < groups; ++g) add(g);
    tile.write(sums + column, kPanel);
  }
  ahead = prefetcher;
}

// `count` groups of a piece, times all rows. The tiles share the loading of `ahead` between them.
template <class F, int Width>
void multiply_tiles(const typename F::Activation* input, int64_t stride, int rows,
                    const typename F::Stored* piece, int count, bool is_first, float* sums,
                    Prefetcher& ahead) {
  for_each_tile(rows, [&](auto height, int row) {
    constexpr int kRows = decltype(height)::value;
    const auto multiply = ahead.stride > 128  ? multiply_piece<F, Width, kRows, 4>
                          : ahead.stride > 64 ? multiply_piece<F, Width, kRows, 2>
                                              : multiply_piece<F, Width, kRows, 1>;
    multiply(input + row * stride, stride, piece, count, is_first, sums + row * kPanel, ahead);
  });
}

// For several tiles, converting the weights once costs less than doing so in each. A piece is then
// one tile wide and so all the deeper, which gives each tile long runs of input.
template <class F>
void multiply_widened(const typename F::Stored* panel, int groups, const float* input,
                      int64_t stride, int rows, float* sums) {
  constexpr int kDepth = kPieceBytes / (kStrip * sizeof(float)), kGroups = kDepth / F::kPack;
  const int share = ceil_div(kGroupBytes<F> / F::kPack, ceil_div(rows, kMaxTileRows));
  alignas(64) float widened[kDepth * kStrip];
  for (int first = 0; first < groups; first += kGroups, input += kDepth) {
    const int count = min(kGroups, groups - first);
    const typename F::Stored* piece = panel + int64_t{first} * kGroupElements<F>;
    Prefetcher ahead{reinterpret_cast<const char*>(piece) + kGroups * kGroupBytes<F>, share};
    for (int column = 0; column < kPanel; column += kStrip) {
      for (int g = 0; g < count; ++g) {
        const typename F::Stored* from = piece + g * kGroupElements<F> + column * F::kPack;
        UNROLL for (int part = 0; part < F::kParts; ++part) {
          UNROLL for (int i = 0; i < kStrip; i += kLanes) {
            store(widened + (g * F::kPack + part) * kStrip + i,
                  F::columns(from + i * F::kPack, part));
          }
        }
      }
      multiply_tiles<Float32, kStrip>(input, stride, rows, widened, count * F::kPack, first == 0,
                                      sums + column, ahead);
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
  if constexpr (sizeof(typename F::Stored) < sizeof(typename F::Activation)) {
    if (tiles > 1) return multiply_widened<F>(start, groups, input, stride, rows, sums);
  }

  // The next piece is loaded meanwhile, unless one pass over this one is all that it takes.
  const bool streams = tiles == 1 && tile_vectors(rows) * kLanes == kPanel;
  const int distance = streams ? kStreamAhead : kPieceGroups * kGroupBytes<F>;
  for (int g = 0; g < groups; g += kPieceGroups, input += kPieceDepth<F>) {
    const typename F::Stored* piece = start + int64_t{g} * kGroupElements<F>;
    Prefetcher ahead{reinterpret_cast<const char*>(piece) + distance,
                     ceil_div(kGroupBytes<F>, tiles)};
    multiply_tiles<F, kPanel>(input, stride, rows, piece, min(kPieceGroups, groups - g), g == 0,
                              sums, ahead);
  }
}

}  // namespace
}  // namespace plimsoll
