// A tile of queries attending to one segment of keys, read where they lie in their blocks.
#pragma once

#include "query_tile.h"

namespace plimsoll {
namespace {

constexpr int kSegmentBlocks = 8, kSegment = kSegmentBlocks * kBlockTokens;
// How many blocks ahead of their use keys and values are prefetched.
constexpr int kBlocksAhead = 2;
constexpr float kLog2E = 1.44269504f;

inline Range segments_of(Range keys) { return {keys.from / kSegment, ceil_div(keys.to, kSegment)}; }

inline Range within_segment(Range keys, int start) {
  return {max(0, keys.from - start), min(kSegment, keys.to - start)};
}

// One row's online softmax over some keys, not yet normalised. It lies in `floats(size)` floats:
// the weighted sum of values, a vector whose lanes add up to the softmax's denominator, and the
// highest score, as a power of 2.
struct PartialSoftmax {
  static constexpr int floats(int size) { return size + 2 * kHeadAlignment; }

  float* exp_sums() const { return acc + size; }
  float& max_score() const { return acc[size + kHeadAlignment]; }
  PartialSoftmax operator[](int row) const { return {acc + row * floats(size), size}; }

  void clear() const {
    for (int i = 0; i < size + kLanes; i += kLanes) store(acc + i, Floats{});
    max_score() = -kInfinity;
  }

  // Not inlined, so that every caller gets the same rounding.
  __attribute__((noinline)) void merge(PartialSoftmax other) const {
    const bool is_higher = other.max_score() > max_score();
    const float* high = is_higher ? other.acc : acc;
    const float* low = is_higher ? acc : other.acc;
    const Floats decay = exp2(splat(-__builtin_fabsf(other.max_score() - max_score())));
    for (int i = 0; i < size + kLanes; i += kLanes) {
      store(acc + i, load(high + i) + load(low + i) * decay);
    }
    max_score() = max(other.max_score(), max_score());
  }

  float* acc;
  int size;
};

// The first blocks of what a thread is likely to read after its present query tile, to prefetch.
template <class F>
struct NextBlocks {
  NextBlocks(const QueryTile<F>& queries, int first_position) {
    const Range keys = queries.visible();
    const int first = max(first_position, keys.from);
    for (int i = 0; i < kBlocksAhead; ++i) {
      blocks[i] = queries.keys(min(first + i * kBlockTokens, keys.to - 1) / kBlockTokens);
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
  // A latent cache's values are copied to `room`.
  Segment(const QueryTile<F>& queries, int index, const NextBlocks<F>& next, Stored* room)
      : queries_(queries), start_(index * kSegment) {
    const Range keys = queries.visible();
    const int first = keys.from / kBlockTokens, last = (keys.to - 1) / kBlockTokens;
    for (int i = 0; i < kSegmentBlocks + kBlocksAhead; ++i) {
      const int block = max(first, index * kSegmentBlocks + i);
      blocks_[i] = block <= last ? queries.keys(block)
                                 : next.blocks[min(block - last, kBlocksAhead) - 1];
      values_[i] = blocks_[i] + queries.padded * kBlockTokens;
      if (queries.is_latent() && i < kSegmentBlocks && block <= last) {
        Stored* values = room + i * kBlockTokens * queries.value_padded;
        queries.transpose_latents(block, values);
        values_[i] = values;
      }
    }
  }

  // Writes the softmax of each of `Rows` rows that sees any of the segment.
  template <int Rows>
  __attribute__((noinline)) void attend(int row, const Activation* q, PartialSoftmax out) const {
    Range keys{visible(row).from, visible(row + Rows - 1).to};
    if (keys.is_empty()) return;
    keys.from -= keys.from % kBlockTokens;
    alignas(64) float scores[Rows * kSegment];
    alignas(64) Activation probs[Rows * kSegment];
    // The first rows read the blocks from memory, and later rows find them in the CPU's cache.
    const bool is_cold = row == 0;
    is_cold ? score<Rows, true>(q, keys, scores) : score<Rows, false>(q, keys, scores);
    const float scale = apply_softcap(scores, Rows, keys);
    if (visible(row).to < round_up(keys.to, kLanes) || visible(row + Rows - 1).from > keys.from) {
      for (int r = 0; r < Rows; ++r) mask(scores + r * kSegment, keys, visible(row + r));
    }
    softmax<Rows>(scores, keys, scale, probs, out);
    constexpr int kVectors = tile_vectors(Rows);
    for (int column = 0; column < out.size; column += kVectors * kLanes) {
      with_constant<kVectors>((out.size - column) / kLanes, [&](auto vectors) {
        constexpr int kCount = decltype(vectors)::value;
        const auto sum = is_cold ? &Segment::sum_values<Rows, kCount, true>
                                 : &Segment::sum_values<Rows, kCount, false>;
        (this->*sum)(probs, keys, column, out);
      });
    }
  }

 private:
  Range visible(int row) const { return within_segment(queries_.visible(row), start_); }

  template <int Rows, bool IsCold>
  INLINE void score(const Activation* q, Range keys, float* scores) const {
    constexpr int kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;
    const int padded = queries_.padded;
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
        tile.add(q + i, padded, column);
      }
      tile.write(scores + key, kSegment);
    }
  }

  // Returns the factor that then turns a score into a power of 2.
  float apply_softcap(float* scores, int rows, Range keys) const {
    const Heads& heads = queries_.args.heads;
    const float scale = heads.scale * (queries_.key_scale() / F::kGain);
    if (heads.softcap == 0) return scale * kLog2E;
    const float slope = scale / heads.softcap;
    for (float* row = scores; row < scores + rows * kSegment; row += kSegment) {
      for (int i = keys.from; i < keys.to; i += kLanes) store(row + i, tanh(load(row + i) * slope));
    }
    return heads.softcap * kLog2E;
  }

  // Masks those of `keys` that lie outside what a row has `seen`.
  static void mask(float* scores, Range keys, Range seen) {
    const auto mask_range = [&](int from, int to) INLINE_LAMBDA {
      for (int i = max(from, keys.from) / kLanes * kLanes; i < min(to, keys.to); i += kLanes) {
        const Ints key = lane_numbers() + i;
        const Floats score = key >= seen.from ? load(scores + i) : splat(-kInfinity);
        store(scores + i, key < seen.to ? score : splat(-kInfinity));
      }
    };
    mask_range(keys.from, seen.from);
    mask_range(seen.to, keys.to);
  }

  template <int Rows>
  INLINE void softmax(const float* scores, Range keys, float scale, Activation* probs,
                      PartialSoftmax out) const {
    Floats maxima[Rows], sums[Rows] = {};
    UNROLL for (int r = 0; r < Rows; ++r) maxima[r] = splat(-kInfinity);
    for (int i = keys.from; i < keys.to; i += kLanes) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        maxima[r] = max(load(scores + r * kSegment + i), maxima[r]);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) maxima[r] = splat(max_lanes(maxima[r]));
    for (int i = keys.from; i < keys.to; i += kLanes) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats exponent = (load(scores + r * kSegment + i) - maxima[r]) * scale;
        const Floats prob = exp2<sizeof(Activation) == 2>(exponent);
        sums[r] += prob;
        store(probs + r * kSegment + i, F::to_activations(prob));
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      store(out[r].exp_sums(), sums[r]);
      out[r].max_score() = maxima[r][0] * scale;
    }
  }

  template <int Rows, int Vectors, bool IsCold>
  __attribute__((noinline)) void sum_values(const Activation* probs, Range keys, int column,
                                            PartialSoftmax out) const {
    const int offset = column * kPack;
    Tile<F, Rows, Vectors> tile;
    tile.clear();
    for (int key = keys.from; key < keys.to; key += kBlockTokens) {
      const Stored* values = values_[key / kBlockTokens] + offset;
      const Stored* ahead = values_[key / kBlockTokens + kBlocksAhead] + offset;
      const int end = min(keys.to, key + kBlockTokens);
      for (int i = key, at = 0; i < end; i += kPack, at += out.size * kPack) {
        if constexpr (IsCold) {
          UNROLL for (int j = 0; j < Vectors * kLanes * kPack; j += kLineElements) {
            __builtin_prefetch(ahead + at + j);
          }
        }
        tile.add(probs + i, kSegment,
                 [&](int v) INLINE_LAMBDA { return values + at + v * kLanes * kPack; });
      }
    }
    tile.write(out.acc + column, PartialSoftmax::floats(out.size));
  }

  const QueryTile<F>& queries_;
  const int start_;
  const Stored* blocks_[kSegmentBlocks + kBlocksAhead];
  const Stored* values_[kSegmentBlocks + kBlocksAhead];
};

}  // namespace
}  // namespace plimsoll
