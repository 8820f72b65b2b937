// A tile of queries attending to one segment of keys, read where they lie in their blocks.
#pragma once

#include "portion.h"

namespace plimsoll {
namespace {

constexpr int kSegment = 8 * kBlockTokens;

// One row's softmax over some keys, not yet normalised. It lies in `floats(size)` floats: the
// weighted sum of values, a vector whose lanes add up to the weights, and the highest score.
struct Softmax {
  static constexpr int floats(int size) { return size + 2 * kHeadAlignment; }

  float* totals() const { return mixed + size; }
  float& peak() const { return mixed[size + kHeadAlignment]; }
  Softmax operator[](int row) const { return {mixed + row * floats(size), size}; }

  void clear() const {
    for (int i = 0; i < size + kLanes; i += kLanes) store(mixed + i, Floats{});
    peak() = -kInfinity;
  }

  // Not inlined, so that every caller gets the same rounding.
  __attribute__((noinline)) void merge(Softmax part) const {
    const bool is_higher = part.peak() > peak();
    const float* high = is_higher ? part.mixed : mixed;
    const float* low = is_higher ? mixed : part.mixed;
    const Floats decay = exp(splat(-__builtin_fabsf(part.peak() - peak())));
    for (int i = 0; i < size + kLanes; i += kLanes) {
      store(mixed + i, load(high + i) + load(low + i) * decay);
    }
    peak() = max(part.peak(), peak());
  }

  float* mixed;
  int size;
};

template <class F>
class Segment {
  using Stored = typename F::Stored;
  using Activation = typename F::Activation;
  static constexpr int kPack = F::kPack;

 public:
  Segment(const Portion<F>& portion, int index) : portion_(portion), start_(index * kSegment) {}

  // Counted from the segment's start.
  Range visible(int row) const {
    const Range all = portion_.visible(row);
    return {max(0, all.from - start_), min(kSegment, all.to - start_)};
  }

  // Writes the softmax of each of the tile's rows that sees any of the segment.
  template <int Rows>
  __attribute__((noinline)) void attend(int row, const Activation* queries, Softmax out) const {
    Range keys{visible(row).from, visible(row + Rows - 1).to};
    if (keys.is_empty()) return;
    // Blocks that lie wholly before a sliding window may hold anything, and are not read.
    keys.from -= keys.from % kBlockTokens;
    alignas(64) float scores[Rows * kSegment];
    alignas(64) Activation weights[Rows * kSegment];
    // The first tile finds the blocks cold; those after it find them in the cache.
    row == 0 ? score<Rows, true>(queries, keys, scores) : score<Rows, false>(queries, keys, scores);
    for (int r = 0; r < Rows; ++r) {
      weigh(scores + r * kSegment, keys, visible(row + r), weights + r * kSegment, out[r]);
    }
    constexpr int kVectors = tile_vectors(Rows);
    for (int column = 0; column < out.size; column += kVectors * kLanes) {
      with_constant<kVectors>((out.size - column) / kLanes, [&](auto vectors) {
        mix<Rows, decltype(vectors)::value>(weights, keys, column, out);
      });
    }
  }

 private:
  template <int Rows, bool Cold>
  INLINE void score(const Activation* queries, Range keys, float* scores) const {
    constexpr int kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;
    constexpr int kGroupBytes = kWidth * kPack * sizeof(Stored);
    const int padded = portion_.padded;
    // Scores outside the visible blocks are never used, so any of those will do for them.
    const int first = start_ + keys.from, last = portion_.visible().to - 1;
    const auto column_at = [&](unsigned key) INLINE_LAMBDA {
      const unsigned position = max(first, min<int>(start_ + key, last));
      return portion_.keys(position / kBlockTokens) + key % kBlockTokens * kPack;
    };
    for (int key = keys.from - keys.from % kWidth; key < keys.to; key += kWidth) {
      const Stored* columns[kVectors];
      const Stored* next_columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        columns[v] = column_at(key + v * kLanes);
        next_columns[v] = column_at(key + v * kLanes + kWidth);
      }
      Tile<F, Rows, kVectors> tile;
      tile.clear();
      for (int i = 0; i < padded; i += kPack) {
        if constexpr (Cold) {
          // The keys of the next pass, and the values that go with these.
          UNROLL for (int v = 0; v < kVectors; v += max(1, 64 * kVectors / kGroupBytes)) {
            __builtin_prefetch(next_columns[v] + i * kBlockTokens, 0, 2);
            __builtin_prefetch(columns[v] + (padded + i) * kBlockTokens, 0, 2);
          }
        }
        tile.add(queries + i, padded,
                 [&](int v) INLINE_LAMBDA { return columns[v] + i * kBlockTokens; });
      }
      tile.write(scores + key, kSegment);
    }
  }

  // Turns a row's scores into weights, which are zero for those of `keys` that it has not `seen`.
  __attribute__((noinline)) void weigh(float* scores, Range keys, Range seen, Activation* weights,
                                       Softmax out) const {
    float scale = portion_.args.heads.scale;
    if (const float cap = portion_.args.heads.softcap; cap > 0) {
      const float slope = scale / cap;
      for (int i = keys.from; i < keys.to; i += kLanes) {
        store(scores + i, tanh(load(scores + i) * slope));
      }
      scale = cap;
    }
    const auto hide = [&](int from, int to) INLINE_LAMBDA {
      for (int i = max(from, keys.from) / kLanes * kLanes; i < min(to, keys.to); i += kLanes) {
        const Ints key = lane_numbers() + i;
        const Floats score = key >= seen.from ? load(scores + i) : splat(-kInfinity);
        store(scores + i, key < seen.to ? score : splat(-kInfinity));
      }
    };
    hide(keys.from, seen.from);
    hide(seen.to, keys.to);
    Floats highest = splat(-kInfinity);
    for (int i = keys.from; i < keys.to; i += kLanes) highest = max(load(scores + i), highest);
    const float peak = out.peak() = max_lanes(highest) * scale;
    Floats totals{};
    for (int i = keys.from; i < keys.to; i += kLanes) {
      const Floats weight = exp(load(scores + i) * scale - peak);
      totals += weight;
      store(weights + i, F::to_activations(weight));
    }
    store(out.totals(), totals);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void mix(const Activation* weights, Range keys, int column,
                                     Softmax out) const {
    Tile<F, Rows, Vectors> tile;
    tile.clear();
    for (int key = keys.from; key < keys.to; key += kBlockTokens) {
      const Stored* value = portion_.values((start_ + key) / kBlockTokens) + column * kPack;
      const int end = min(keys.to, key + kBlockTokens);
      for (int i = key; i < end; i += kPack, value += out.size * kPack) {
        tile.add(weights + i, kSegment,
                 [&](int v) INLINE_LAMBDA { return value + v * kLanes * kPack; });
      }
    }
    tile.write(out.mixed + column, Softmax::floats(out.size));
  }

  const Portion<F>& portion_;
  const int start_;
};

}  // namespace
}  // namespace plimsoll
