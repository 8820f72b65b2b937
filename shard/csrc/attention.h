// Rotary embedding, the cache write and causal attention over KV blocks, read where they lie.
//
// Keys are taken in windows aligned to their positions, with a running softmax. So the memory used
// does not depend on the context, and the result does not depend on how a prompt was chunked.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace plimsoll {
namespace {

constexpr int kWindow = 8 * kBlockTokens;
constexpr int kQueryRows = 48;

// Some tokens of one span, with the query heads that share one KV head.
struct Portion {
  const int32_t* table;
  int kv_head;
  int row;  // in the step
  int position;
  int tokens;
};

// Calls body(portion) in parallel. Portions end at the multiples of `tokens`, counted by position.
template <class Body>
void for_each_portion(const AttentionArgs& args, int tokens, const Body& body) {
  const auto portions_of = [&](const Span& span) {
    return ceil_div(span.start + span.length, tokens) - span.start / tokens;
  };
  int count = 0;
  for (int i = 0; i < args.span_count; ++i) count += portions_of(args.spans[i]);
  parallel_for(count * args.kv_heads, [&](int task) {
    int index = task % count, row = 0;
    const Span* span = args.spans;
    for (; index >= portions_of(*span); ++span) {
      index -= portions_of(*span);
      row += span->length;
    }
    const int aligned = (span->start / tokens + index) * tokens;
    const int first = max(aligned, span->start);
    const int end = min(aligned + tokens, span->start + span->length);
    body(Portion{args.block_tables + span->slot * args.table_stride, task / count,
                 row + first - span->start, first, end - first});
  });
}

template <class F>
class HeadAttention {
  using Stored = typename F::Stored;
  using Activation = typename F::Activation;
  static constexpr int kPack = F::kPack;

 public:
  HeadAttention(const AttentionArgs& args, const Portion& portion)
      : args_(args),
        portion_(portion),
        size_(args.head_size),
        padded_(round_up(args.head_size, kHeadAlignment)),
        group_(args.query_heads / args.kv_heads),
        rows_(portion.tokens * group_) {}

  void write_cache() const {
    auto* rotated = static_cast<float*>(thread_scratch(padded_ * sizeof(float)));
    for (int t = 0; t < portion_.tokens; ++t) {
      const int position = portion_.position + t, offset = position % kBlockTokens;
      Stored* key = keys(position / kBlockTokens) + offset * kPack;
      Stored* value = values(position / kBlockTokens) + offset / kPack * kPack * padded_;
      rotate(t, args_.query_heads + portion_.kv_head, rotated);
      const float* fresh = head(t, args_.query_heads + args_.kv_heads + portion_.kv_head);
      for (int i = 0; i < padded_; i += kLanes) {
        const auto narrow_key = F::narrow(load(rotated + i));
        const auto narrow_value = F::narrow(load_some(fresh + i, size_ - i));
        Stored lanes[kLanes];
        store(lanes, narrow_key);
        UNROLL for (int j = 0; j < kLanes; j += kPack) {
          __builtin_memcpy(key + (i + j) * kBlockTokens, lanes + j, sizeof(Stored) * kPack);
        }
        if constexpr (kPack == 1) {
          store(value + i, narrow_value);
        } else {
          // The first token of a pair clears the second: zero weight times a stale NaN is NaN.
          const Words wide = __builtin_convertvector(narrow_value, Words);
          Stored* pairs = value + i * kPack;
          store(pairs, offset % 2 == 0 ? wide : (load<Words>(pairs) & 0xffff) | wide << 16);
        }
      }
    }
  }

  void attend() {
    prepare();
    const int end = portion_.position + portion_.tokens;
    for (int window = 0; window < end; window += kWindow) {
      for_each_tile(rows_, [&](auto height, int row) {
        constexpr int kRows = decltype(height)::value;
        const int count = visible(row + kRows - 1, window);
        if (count <= 0) return;
        // The first tile finds the blocks cold; those after it find them in the cache.
        if (row == 0) {
          attend_window<kRows, true>(row, window, count);
        } else {
          attend_window<kRows, false>(row, window, count);
        }
      });
    }
    for (int row = 0; row < rows_; ++row) {
      Activation* output = static_cast<Activation*>(args_.output) +
                           (portion_.row + row / group_) * args_.output_stride +
                           (portion_.kv_head * group_ + row % group_) * size_;
      const float scale = 1 / totals_[row];
      for (int i = 0; i < size_; i += kLanes) {
        const Floats value = load(mixed_ + row * padded_ + i) * scale;
        store_some(output + i, F::to_activations(value), size_ - i);
      }
    }
  }

 private:
  Stored* keys(int index) const {
    const int64_t block = portion_.kv_head * args_.block_count + portion_.table[index];
    return static_cast<Stored*>(args_.cache) + block * 2 * kBlockTokens * padded_;
  }
  Stored* values(int index) const { return keys(index) + kBlockTokens * padded_; }

  const float* head(int token, int index) const {
    return args_.qkv + (portion_.row + token) * args_.qkv_stride + index * size_;
  }

  // How many of a window's keys a query row may see.
  int visible(int row, int window) const {
    return min(kWindow, portion_.position + row / group_ + 1 - window);
  }

  void rotate(int token, int head_index, float* rotated) const {
    const int half = size_ / 2;
    const float* input = head(token, head_index);
    const float* rotation = args_.rotation + int64_t{portion_.row + token} * size_;
    for (int i = 0; i < half; i += kLanes) {
      const int left = half - i;
      const Floats x = load_some(input + i, left), y = load_some(input + half + i, left);
      const Floats cos = load_some(rotation + i, left), sin = load_some(rotation + half + i, left);
      store_some(rotated + i, x * cos - y * sin, left);
      store_some(rotated + half + i, y * cos + x * sin, left);
    }
    for (int i = size_; i < padded_; ++i) rotated[i] = 0;
  }

  void prepare() {
    const int matrix = rows_ * padded_;
    mixed_ = static_cast<float*>(thread_scratch((2 * matrix + 2 * rows_) * sizeof(float)));
    queries_ = reinterpret_cast<Activation*>(mixed_ + matrix);
    peaks_ = mixed_ + 2 * matrix;
    totals_ = peaks_ + rows_;
    for (int row = 0; row < rows_; ++row) {
      float* mixed = mixed_ + row * padded_;
      rotate(row / group_, portion_.kv_head * group_ + row % group_, mixed);
      for (int i = 0; i < padded_; i += kLanes) {
        store(queries_ + row * padded_ + i, F::to_activations(load(mixed + i)));
        store(mixed + i, Floats{});
      }
      peaks_[row] = -kInfinity;
      totals_[row] = 0;
    }
  }

  template <int Rows, bool Cold>
  __attribute__((noinline)) void attend_window(int row, int window, int count) {
    alignas(64) float scores[Rows * kWindow];
    alignas(64) Activation weights[Rows * kWindow];
    const int first_block = window / kBlockTokens;
    score<Rows, Cold>(row, first_block, count, scores);
    for (int r = 0; r < Rows; ++r) {
      weigh(row + r, scores + r * kWindow, visible(row + r, window), count, weights + r * kWindow);
    }
    constexpr int kVectors = tile_vectors(Rows);
    for (int column = 0; column < padded_; column += kVectors * kLanes) {
      with_constant<kVectors>((padded_ - column) / kLanes, [&](auto vectors) {
        mix<Rows, decltype(vectors)::value>(row, column, first_block, count, weights);
      });
    }
  }

  template <int Rows, bool Cold>
  INLINE void score(int row, int first_block, int count, float* scores) const {
    constexpr int kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;
    constexpr int kGroupBytes = kWidth * kPack * sizeof(Stored);
    const int last_block = (portion_.position + portion_.tokens - 1) / kBlockTokens;
    // Scores beyond the last block are never used, so any block of the sequence will do for them.
    const auto block_at = [&](int key) INLINE_LAMBDA {
      return min(first_block + key / kBlockTokens, last_block);
    };
    const Activation* queries = queries_ + row * padded_;
    for (int key = 0; key < count; key += kWidth) {
      const Stored* columns[kVectors];
      const Stored* next_columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = key + v * kLanes;
        columns[v] = keys(block_at(at)) + at % kBlockTokens * kPack;
        next_columns[v] = keys(block_at(at + kWidth)) + (at + kWidth) % kBlockTokens * kPack;
      }
      Tile<F, Rows, kVectors> tile;
      tile.clear();
      for (int i = 0; i < padded_; i += kPack) {
        if constexpr (Cold) {
          // The keys of the next pass, and the values that go with these.
          UNROLL for (int v = 0; v < kVectors; v += max(1, 64 * kVectors / kGroupBytes)) {
            __builtin_prefetch(next_columns[v] + i * kBlockTokens, 0, 2);
            __builtin_prefetch(columns[v] + (padded_ + i) * kBlockTokens, 0, 2);
          }
        }
        tile.add(queries + i, padded_,
                 [&](int v) INLINE_LAMBDA { return columns[v] + i * kBlockTokens; });
      }
      tile.write(scores + key, kWindow);
    }
  }

  // Turns a row's first `seen` scores into weights, and zeroes the rest up to `count`.
  INLINE void weigh(int row, float* scores, int seen, int count, Activation* weights) {
    const int end = round_up(count, kLanes);
    for (int i = max(seen, 0) / kLanes * kLanes; i < end; i += kLanes) {
      store(scores + i, lane_numbers() + i < seen ? load(scores + i) : splat(-kInfinity));
    }
    Floats highest = splat(-kInfinity);
    for (int i = 0; i < end; i += kLanes) highest = max(load(scores + i), highest);
    const float peak = max(max_lanes(highest) * args_.scale, peaks_[row]);
    const Floats scale = splat(args_.scale);
    Floats total{};
    for (int i = 0; i < end; i += kLanes) {
      const Floats weight = exp(load(scores + i) * scale - peak);
      total += weight;
      store(weights + i, F::to_activations(weight));
    }
    if (peak != peaks_[row]) {
      const Floats decay = exp(splat(peaks_[row] - peak));
      float* mixed = mixed_ + row * padded_;
      for (int i = 0; i < padded_; i += kLanes) store(mixed + i, load(mixed + i) * decay);
      totals_[row] *= decay[0];
      peaks_[row] = peak;
    }
    totals_[row] += sum_lanes(total);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void mix(int row, int column, int first_block, int count,
                                     const Activation* weights) {
    float* mixed = mixed_ + row * padded_ + column;
    const int padded = padded_;
    Tile<F, Rows, Vectors> tile;
    tile.read(mixed, padded);
    for (int key = 0; key < count; key += kBlockTokens) {
      const Stored* value = values(first_block + key / kBlockTokens) + column * kPack;
      const int end = min(count, key + kBlockTokens);
      for (int i = key; i < end; i += kPack, value += padded * kPack) {
        tile.add(weights + i, kWindow,
                 [&](int v) INLINE_LAMBDA { return value + v * kLanes * kPack; });
      }
    }
    tile.write(mixed, padded);
  }

  const AttentionArgs& args_;
  const Portion portion_;
  const int size_, padded_, group_, rows_;
  Activation* queries_ = nullptr;
  float* mixed_ = nullptr;   // each row's weighted sum of values so far
  float* peaks_ = nullptr;   // its highest score
  float* totals_ = nullptr;  // and the sum of its weights
};

template <class F>
void attention(const AttentionArgs& args) {
  // All writes come first: a span may read blocks that another span of the same step fills.
  for_each_portion(args, kBlockTokens, [&](const Portion& portion) {
    HeadAttention<F>(args, portion).write_cache();
  });
  const int tokens = max(1, kQueryRows * args.kv_heads / args.query_heads);
  for_each_portion(args, tokens,
                   [&](const Portion& portion) { HeadAttention<F>(args, portion).attend(); });
}

}  // namespace
}  // namespace plimsoll
