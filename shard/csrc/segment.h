// A tile of queries attending to one segment of keys, read where they lie in their blocks.
#pragma once

#include "portion.h"

namespace plimsoll {
namespace {

constexpr int kSegmentBlocks = 8, kSegment = kSegmentBlocks * kBlockTokens;
// How many blocks ahead of their use keys and values are fetched.
constexpr int kBlocksAhead = 2;

inline Range segments_of(Range keys) { return {keys.from / kSegment, ceil_div(keys.to, kSegment)}; }

inline Range within_segment(Range keys, int start) {
  return {max(0, keys.from - start), min(kSegment, keys.to - start)};
}

// One row's softmax over some keys, not yet normalised. It lies in `floats(size)` floats: the
// weighted sum of values, a vector whose lanes add up to the weights, and the highest score,
// as a power of 2.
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
    const Floats decay = exp2(splat(-__builtin_fabsf(part.peak() - peak())));
    for (int i = 0; i < size + kLanes; i += kLanes) {
      store(mixed + i, load(high + i) + load(low + i) * decay);
    }
    peak() = max(part.peak(), peak());
  }

  float* mixed;
  int size;
};

// The first blocks of what a thread is likely to read after its present portion.
template <class F>
struct Sequel {
  Sequel(const Portion<F>& portion, int first_position) {
    const Range keys = portion.visible();
    const int first = max(first_position, keys.from);
    for (int i = 0; i < kBlocksAhead; ++i) {
      blocks[i] = portion.keys(min(first + i * kBlockTokens, keys.to - 1) / kBlockTokens);
    }
  }

  const typename F::Stored* blocks[kBlocksAhead];
};

template <class F>
class Segment {
  using Stored = typename F::Stored;
  using Activation = typename F::Activation;
  static constexpr int kPack = F::kPack;
  static constexpr int kLineElements = 64 / sizeof(Stored);

 public:
  // Blocks that lie wholly before a sliding window may hold anything, and are not read. Scores
  // outside the visible blocks are never used, so any block will do for them.
  Segment(const Portion<F>& portion, int index, const Sequel<F>& sequel)
      : portion_(portion), start_(index * kSegment) {
    const Range keys = portion.visible();
    const int first = keys.from / kBlockTokens, last = (keys.to - 1) / kBlockTokens;
    for (int i = 0; i < kSegmentBlocks + kBlocksAhead; ++i) {
      const int block = max(first, index * kSegmentBlocks + i);
      blocks_[i] = block <= last ? portion.keys(block)
                                 : sequel.blocks[min(block - last, kBlocksAhead) - 1];
    }
  }

  // Writes the softmax of each of the tile's rows that sees any of the segment.
  template <int Rows>
  __attribute__((noinline)) void attend(int row, const Activation* queries, Softmax out) const {
    Range keys{visible(row).from, visible(row + Rows - 1).to};
    if (keys.is_empty()) return;
    keys.from -= keys.from % kBlockTokens;
    alignas(64) float scores[Rows * kSegment];
    alignas(64) Activation weights[Rows * kSegment];
    // The first tile finds the blocks cold; those after it find them in the cache.
    const bool is_cold = row == 0;
    is_cold ? score<Rows, true>(queries, keys, scores) : score<Rows, false>(queries, keys, scores);
    const float scale = cap(scores, Rows, keys);
    if (visible(row).to < round_up(keys.to, kLanes) || visible(row + Rows - 1).from > keys.from) {
      for (int r = 0; r < Rows; ++r) hide(scores + r * kSegment, keys, visible(row + r));
    }
    weigh<Rows>(scores, keys, scale, weights, out);
    constexpr int kVectors = tile_vectors(Rows);
    for (int column = 0; column < out.size; column += kVectors * kLanes) {
      with_constant<kVectors>((out.size - column) / kLanes, [&](auto vectors) {
        constexpr int kCount = decltype(vectors)::value;
        const auto mix_some = is_cold ? &Segment::mix<Rows, kCount, true>
                                      : &Segment::mix<Rows, kCount, false>;
        (this->*mix_some)(weights, keys, column, out);
      });
    }
  }

 private:
  Range visible(int row) const { return within_segment(portion_.visible(row), start_); }

  template <int Rows, bool IsCold>
  INLINE void score(const Activation* queries, Range keys, float* scores) const {
    constexpr int kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;
    const int padded = portion_.padded;
    for (int key = keys.from - keys.from % kWidth; key < keys.to; key += kWidth) {
      const Stored* const* blocks = blocks_ + key / kBlockTokens;
      const int offset = kWidth < kBlockTokens ? key % kBlockTokens * kPack : 0;
      Tile<F, Rows, kVectors> tile;
      tile.clear();
      for (int i = 0; i < padded; i += kPack) {
        const auto column = [&](int v, int ahead = 0) INLINE_LAMBDA {
          return blocks[v * kLanes / kBlockTokens + ahead] + offset + i * kBlockTokens +
                 v * kLanes % kBlockTokens * kPack;
        };
        if constexpr (IsCold) {
          UNROLL for (int v = 0; v < kVectors; v += ceil_div(kLineElements, kLanes * kPack)) {
            __builtin_prefetch(column(v, kBlocksAhead));
          }
        }
        tile.add(queries + i, padded, column);
      }
      tile.write(scores + key, kSegment);
    }
  }

  // Applies any soft cap. Returns what the scores are then to be multiplied by, for powers of 2.
  float cap(float* scores, int rows, Range keys) const {
    constexpr float kLog2E = 1.44269504f;
    const Heads& heads = portion_.args.heads;
    if (heads.softcap == 0) return heads.scale * kLog2E;
    const float slope = heads.scale / heads.softcap;
    for (float* row = scores; row < scores + rows * kSegment; row += kSegment) {
      for (int i = keys.from; i < keys.to; i += kLanes) store(row + i, tanh(load(row + i) * slope));
    }
    return heads.softcap * kLog2E;
  }

  // Takes those of `keys` that a row has not `seen` out of its softmax.
  static void hide(float* scores, Range keys, Range seen) {
    const auto hide_among = [&](int from, int to) INLINE_LAMBDA {
      for (int i = max(from, keys.from) / kLanes * kLanes; i < min(to, keys.to); i += kLanes) {
        const Ints key = lane_numbers() + i;
        const Floats score = key >= seen.from ? load(scores + i) : splat(-kInfinity);
        store(scores + i, key < seen.to ? score : splat(-kInfinity));
      }
    };
    hide_among(keys.from, seen.from);
    hide_among(seen.to, keys.to);
  }

  template <int Rows>
  INLINE void weigh(const float* scores, Range keys, float scale, Activation* weights,
                    Softmax out) const {
    Floats peaks[Rows], totals[Rows] = {};
    UNROLL for (int r = 0; r < Rows; ++r) peaks[r] = splat(-kInfinity);
    for (int i = keys.from; i < keys.to; i += kLanes) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        peaks[r] = max(load(scores + r * kSegment + i), peaks[r]);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) peaks[r] = splat(max_lanes(peaks[r]));
    for (int i = keys.from; i < keys.to; i += kLanes) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats exponent = (load(scores + r * kSegment + i) - peaks[r]) * scale;
        const Floats weight = exp2<sizeof(Activation) == 2>(exponent);
        totals[r] += weight;
        store(weights + r * kSegment + i, F::to_activations(weight));
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      store(out[r].totals(), totals[r]);
      out[r].peak() = peaks[r][0] * scale;
    }
  }

  template <int Rows, int Vectors, bool IsCold>
  __attribute__((noinline)) void mix(const Activation* weights, Range keys, int column,
                                     Softmax out) const {
    const int offset = out.size * kBlockTokens + column * kPack;
    Tile<F, Rows, Vectors> tile;
    tile.clear();
    for (int key = keys.from; key < keys.to; key += kBlockTokens) {
      const Stored* values = blocks_[key / kBlockTokens] + offset;
      const Stored* ahead = blocks_[key / kBlockTokens + kBlocksAhead] + offset;
      const int end = min(keys.to, key + kBlockTokens);
      for (int i = key, at = 0; i < end; i += kPack, at += out.size * kPack) {
        if constexpr (IsCold) {
          UNROLL for (int j = 0; j < Vectors * kLanes * kPack; j += kLineElements) {
            __builtin_prefetch(ahead + at + j);
          }
        }
        tile.add(weights + i, kSegment,
                 [&](int v) INLINE_LAMBDA { return values + at + v * kLanes * kPack; });
      }
    }
    tile.write(out.mixed + column, Softmax::floats(out.size));
  }

  const Portion<F>& portion_;
  const int start_;
  const Stored* blocks_[kSegmentBlocks + kBlocksAhead];
};

}  // namespace
}  // namespace plimsoll
