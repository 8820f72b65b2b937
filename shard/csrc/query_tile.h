// The unit of attention's work: a few tokens of one sequence, with the query heads that share one
// KV head. It knows where its queries and blocks lie and which keys each query sees, and it does
// the rotation and the cache write.
#pragma once

#include "float8.h"
#include "norm.h"
#include "tile.h"

namespace plimsoll {
namespace {

// Consecutive tokens of one span.
struct Chunk {
  int slot;
  int row;  // in the step
  int position;
  int count;
};

// Splits the spans at the positions that are multiples of `size`. Returns the number of chunks.
inline int split_spans(const AttentionArgs& args, int size, Chunk* chunks) {
  int count = 0, row = 0;
  for (const Span* span = args.spans; span < args.spans + args.span_count; ++span) {
    for (int position = span->start, end = position + span->length; position < end;) {
      const int length = min(size - position % size, end - position);
      chunks[count++] = {span->slot, row, position, length};
      row += length;
      position += length;
    }
  }
  return count;
}

// Positions `from` up to `to`.
struct Range {
  int from, to;
  bool is_empty() const { return from >= to; }
};

template <class F>
struct QueryTile {
  using Stored = typename F::Stored;
  using Activation = typename F::Activation;
  static constexpr int kPack = F::kPack;
  static constexpr bool kIsScaled = sizeof(Stored) == 1;

  QueryTile(const AttentionArgs& args, const Chunk& chunk, int kv_head)
      : args(args),
        chunk(chunk),
        kv_head(kv_head),
        size(args.heads.size),
        padded(round_up(size, kHeadAlignment)),
        value_size(is_latent() ? args.heads.latent_size : size),
        value_padded(round_up(value_size, kHeadAlignment)),
        group(args.heads.queries / args.heads.kv),
        rows(chunk.count * group),
        table_(block_table(args.cache, kv_head, chunk.slot)),
        first_page_(args.cache.pool + args.cache.places[kv_head].offset) {}

  bool is_latent() const { return args.heads.latent_size > 0; }

  Stored* keys(int block) const {
    return reinterpret_cast<Stored*>(first_page_ + table_[block] * args.cache.page_bytes);
  }
  Stored* values(int block) const { return keys(block) + kBlockTokens * padded; }

  // What the cache's keys, and its values, were divided by.
  float key_scale() const { return kIsScaled ? args.heads.cache_scales[kv_head] : 1; }
  float value_scale() const {
    return kIsScaled ? args.heads.cache_scales[(is_latent() ? 0 : args.heads.kv) + kv_head] : 1;
  }

  // A row is one query head of one token.
  Range visible(int row) const {
    const int to = chunk.position + row / group + 1;
    return {args.heads.window > 0 ? max(0, to - args.heads.window) : 0, to};
  }

  // To any row.
  Range visible() const { return {visible(0).from, chunk.position + chunk.count}; }

  // A token's heads lie far from the next token's, and may be in another core's cache.
  INLINE void prefetch_heads(int first, int count) const {
    for (int t = 0; t < chunk.count; ++t) {
      for (int i = 0; i < count * size; i += 16) __builtin_prefetch(head(t, first) + i);
    }
  }

  int query_head(int row) const { return kv_head * group + row % group; }

  void rotate_query(int row, float* rotated) const {
    norm_and_rotate(row / group, query_head(row), args.heads.query_norm, rotated);
    if (args.heads.query_beta == 0) return;
    const int periods = (chunk.position + row / group) / args.heads.query_period;
    const float factor = __builtin_fmaf(args.heads.query_beta, __builtin_log1pf(periods), 1);
    for (int i = 0; i < padded; i += kLanes) store(rotated + i, load(rotated + i) * factor);
  }

  Activation* output(int row) const {
    const int64_t start = (chunk.row + row / group) * args.output_stride;
    return static_cast<Activation*>(args.output) + start + query_head(row) * value_size;
  }

  void write_cache() const {
    auto* rotated = static_cast<float*>(thread_scratch(padded * sizeof(float)));
    const int key_head = args.heads.queries + kv_head;
    const int value_head = key_head + (args.heads.kv_projections - 1) * args.heads.kv;
    prefetch_heads(key_head, 1);
    prefetch_heads(value_head, 1);
    for (int t = 0; t < chunk.count; ++t) {
      const int position = chunk.position + t, offset = position % kBlockTokens;
      Stored* key = keys(position / kBlockTokens) + offset * kPack;
      Stored* value = values(position / kBlockTokens) + offset / kPack * kPack * padded;
      norm_and_rotate(t, key_head, args.heads.key_norm, rotated);
      const float* new_value = head(t, value_head);
      const float norm =
          args.heads.normalises_values ? inverse_rms(new_value, size, args.heads.epsilon) : 1;
      for (int i = 0; i < padded; i += kLanes) {
        const auto narrow_key = F::narrow(load(rotated + i) / key_scale());
        Stored lanes[kLanes];
        store(lanes, narrow_key);
        UNROLL for (int j = 0; j < kLanes; j += kPack) {
          __builtin_memcpy(key + (i + j) * kBlockTokens, lanes + j, sizeof(Stored) * kPack);
        }
        if (is_latent()) continue;
        const Floats normed = load_some(new_value + i, size - i) * norm;
        const auto narrow_value = F::narrow(normed / value_scale());
        if constexpr (kPack == 1) {
          store(value + i, narrow_value);
        } else {
          // The first token of a pair clears the second: zero weight times a stale NaN is NaN.
          using Pairs = typename F::Pairs;
          constexpr int kBits = 8 * sizeof(Stored);
          const Pairs wide = __builtin_convertvector(narrow_value, Pairs);
          Stored* pairs = value + i * kPack;
          const Pairs first = load<Pairs>(pairs) & ((1 << kBits) - 1);
          store(pairs, offset % 2 == 0 ? wide : first | wide << kBits);
        }
      }
    }
  }

  // A latent cache is laid out for the scores. This copies a block's latents out as values.
  void transpose_latents(int block, Stored* to) const {
    const int tokens = min(kBlockTokens, visible().to - block * kBlockTokens);
    const Stored* latents = keys(block) + (size - value_size) * kBlockTokens;
    for (int t = 0; t < tokens; t += kPack, to += kPack * value_padded) {
      const Stored* from = latents + t * kPack;
      for (int i = 0; i < value_size; i += kPack, from += kPack * kBlockTokens) {
        if constexpr (kPack == 1) {
          to[i] = *from;
        } else {
          // Two channels of two tokens. A token that is not written yet might be NaN.
          Stored square[] = {from[0], from[2], from[1], from[3]};
          if (t + 1 == tokens) square[1] = square[3] = 0;
          __builtin_memcpy(to + i * kPack, square, sizeof square);
        }
      }
      for (int i = value_size * kPack; i < value_padded * kPack; ++i) to[i] = 0;
    }
  }

  const AttentionArgs& args;
  const Chunk chunk;
  const int kv_head, size, padded, value_size, value_padded, group, rows;

 private:
  const float* head(int token, int index) const {
    return args.qkv + (chunk.row + token) * args.qkv_stride + index * size;
  }

  // Not inlined, so that every caller gets the same rounding.
  __attribute__((noinline)) void norm_and_rotate(int token, int head_index, const float* norm,
                                                 float* out) const {
    const float* input = head(token, head_index);
    const float scale = norm ? inverse_rms(input, size, args.heads.epsilon) : 1;
    const auto normed = [&](int at, int count) INLINE_LAMBDA {
      const Floats value = load_some(input + at, count);
      return norm ? value * scale * load_some(norm + at, count) : value;
    };
    for (int i = args.rotary_size; i < size; i += kLanes) {
      store_some(out + i, normed(i, size - i), padded - i);
    }
    if (args.rotation != nullptr) {
      const float* angles = args.rotation + (chunk.row + token) * args.rotation_stride;
      for (int i = 0, half = args.rotary_size / 2; i < half; i += kLanes) {
        const int left = half - i;
        const Floats x = normed(i, left), y = normed(half + i, left);
        const Floats cos = load_some(angles + i, left), sin = load_some(angles + half + i, left);
        store_some(out + i, x * cos - y * sin, left);
        store_some(out + half + i, y * cos + x * sin, left);
      }
    }
    for (int i = size; i < padded; ++i) out[i] = 0;
  }

  const int32_t* const table_;
  char* const first_page_;  // this head's place in page 0
};

}  // namespace
}  // namespace plimsoll
