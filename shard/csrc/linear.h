// Products with a packed weight matrix, and lookups of its rows.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace plimsoll {
namespace {

constexpr int kTaskRows = 96;
// A panel is worked through in pieces that stay in the first-level cache for all of a task's rows.
constexpr int kPieceBytes = 16 * 1024;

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

template <class F>
void store_row(const LinearArgs& args, int panel, int64_t row, const float* sums) {
  const auto biased = [&](int i) INLINE_LAMBDA {
    return args.bias ? load(sums + i) + load(args.bias + panel * kPanel + i) : load(sums + i);
  };
  if (args.epilogue == Epilogue::gate) {
    constexpr int kHalf = kPanel / 2;
    auto* output = static_cast<typename F::Activation*>(args.output) + row * args.output_stride;
    for (int i = 0, at = panel * kHalf; i < kHalf; i += kLanes, at += kLanes) {
      const Floats gated = silu(biased(i)) * biased(kHalf + i);
      store_some(output + at, F::to_activations(gated), args.outputs - at);
    }
    return;
  }
  float* output = static_cast<float*>(args.output) + row * args.output_stride;
  for (int i = 0, at = panel * kPanel; i < kPanel; i += kLanes, at += kLanes) {
    Floats value = biased(i);
    if (args.epilogue == Epilogue::add) value += load_some(output + at, args.outputs - at);
    store_some(output + at, value, args.outputs - at);
  }
}

template <class F>
void multiply_panel(const LinearArgs& args, int panel, int first_row, int rows) {
  constexpr int kPieceGroups = kPieceBytes / kGroupBytes<F>;
  const int groups = ceil_div(args.depth, F::kPack);
  const int tiles = ceil_div(rows, kMaxTileRows);
  const auto* input =
      static_cast<const typename F::Activation*>(args.input) + first_row * args.input_stride;
  const auto* weights = static_cast<const typename F::Stored*>(args.panels) +
                        int64_t{panel} * groups * kGroupElements<F>;
  alignas(64) float sums[kTaskRows * kPanel];

  for (int g = 0; g < groups; g += kPieceGroups) {
    const typename F::Stored* piece = weights + int64_t{g} * kGroupElements<F>;
    const int count = min(kPieceGroups, groups - g);
    // The tiles share the loading of the next piece between them. A lone tile only streams.
    const int distance = tiles == 1 ? 4096 : kPieceBytes;
    Prefetcher ahead{reinterpret_cast<const char*>(piece) + distance,
                     ceil_div(kGroupBytes<F>, tiles)};
    for_each_tile(rows, [&](auto height, int row) {
      constexpr int kRows = decltype(height)::value;
      const auto multiply = ahead.stride > 128  ? multiply_piece<F, kRows, 4>
                            : ahead.stride > 64 ? multiply_piece<F, kRows, 2>
                                                : multiply_piece<F, kRows, 1>;
      multiply(input + row * args.input_stride + g * F::kPack, args.input_stride, piece, count,
               g == 0, sums + row * kPanel, ahead);
    });
  }
  for (int row = 0; row < rows; ++row) {
    store_row<F>(args, panel, first_row + row, sums + row * kPanel);
  }
}

template <class F>
void linear(const LinearArgs& args) {
  if (args.rows == 0) return;
  const int panels = ceil_div(args.outputs, args.epilogue == Epilogue::gate ? kPanel / 2 : kPanel);
  const int height = round_up(ceil_div(args.rows, ceil_div(args.rows, kTaskRows)), kMaxTileRows);
  const int bands = ceil_div(args.rows, height);
  parallel_for(panels * bands, [&](int task) {
    const int first_row = task % bands * height;
    multiply_panel<F>(args, task / bands, first_row, min(height, args.rows - first_row));
  });
}

// Reading embeddings out of the packed matrix lets a tied output layer share their memory.
template <class F>
void lookup(const LookupArgs& args) {
  const int groups = ceil_div(args.depth, F::kPack);
  parallel_for(args.rows, [&](int row) {
    float* output = args.output + row * args.output_stride;
    const int id = args.ids[row];
    if (id < 0 || id >= args.outputs) {
      __builtin_memset(output, 0, args.depth * sizeof(float));
      return;
    }
    const auto* column = static_cast<const typename F::Stored*>(args.panels) +
                         int64_t{id / kPanel} * groups * kGroupElements<F> + id % kPanel * F::kPack;
    for (int i = 0; i < args.depth; ++i) {
      output[i] = F::widen(column[i / F::kPack * kGroupElements<F> + i % F::kPack]);
    }
  });
}

}  // namespace
}  // namespace plimsoll
