// Some tokens of one span, with the heads that share one KV head: where their queries and their
// blocks lie, what each may see, and the rotation and the cache write.
#pragma once

#include "norm.h"
#include "tile.h"

namespace plimsoll {
namespace {

struct Tokens {
  const int32_t* table;
  int row;  // in the step
  int position;
  int count;
};

// Cuts the spans at the positions that are multiples of `most`. Returns the number of parts.
inline int cut_spans(const Batch& batch, int most, Tokens* parts) {
  int count = 0, row = 0;
  for (const Span* span = batch.spans; span < batch.spans + batch.span_count; ++span) {
    const int32_t* table = batch.block_tables + span->slot * batch.table_stride;
    for (int position = span->start, end = position + span->length; position < end;) {
      const int length = min(most - position % most, end - position);
      parts[count++] = {table, row, position, length};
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
struct Portion {
  using Stored = typename F::Stored;
  using Activation = typename F::Activation;
  static constexpr int kPack = F::kPack;

  Portion(const AttentionArgs& args, const Tokens& tokens, int kv_head)
      : args(args),
        tokens(tokens),
        kv_head(kv_head),
        size(args.heads.size),
        padded(round_up(size, kHeadAlignment)),
        group(args.heads.queries / args.heads.kv),
        rows(tokens.count * group) {}

  Stored* keys(int index) const {
    const int64_t block = kv_head * args.block_count + tokens.table[index];
    return static_cast<Stored*>(args.cache) + block * 2 * kBlockTokens * padded;
  }
  Stored* values(int index) const { return keys(index) + kBlockTokens * padded; }

  // A row is one query head of one token.
  Range visible(int row) const {
    const int to = tokens.position + row / group + 1;
    return {args.heads.window > 0 ? max(0, to - args.heads.window) : 0, to};
  }

  // To any row.
  Range visible() const { return {visible(0).from, tokens.position + tokens.count}; }

  // A token's heads lie far from the next token's, and may be in another core's cache.
  INLINE void prefetch_heads(int first, int count) const {
    for (int t = 0; t < tokens.count; ++t) {
      for (int i = 0; i < count * size; i += 16) __builtin_prefetch(head(t, first) + i);
    }
  }

  void rotate_query(int row, float* rotated) const {
    rotate(row / group, kv_head * group + row % group, args.heads.query_norm, rotated);
  }

  Activation* output(int row) const {
    const int64_t start = (tokens.row + row / group) * args.output_stride;
    return static_cast<Activation*>(args.output) + start + (kv_head * group + row % group) * size;
  }

  void write_cache() const {
    auto* rotated = static_cast<float*>(thread_scratch(padded * sizeof(float)));
    const int key_head = args.heads.queries + kv_head, value_head = key_head + args.heads.kv;
    prefetch_heads(key_head, 1);
    prefetch_heads(value_head, 1);
    for (int t = 0; t < tokens.count; ++t) {
      const int position = tokens.position + t, offset = position % kBlockTokens;
      Stored* key = keys(position / kBlockTokens) + offset * kPack;
      Stored* value = values(position / kBlockTokens) + offset / kPack * kPack * padded;
      rotate(t, key_head, args.heads.key_norm, rotated);
      const float* fresh = head(t, value_head);
      for (int i = 0; i < padded; i += kLanes) {
        const auto narrow_key = F::narrow(load(rotated + i));
        const auto narrow_value = F::narrow(load_some(fresh + i, size - i));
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

  const AttentionArgs& args;
  const Tokens tokens;
  const int kv_head, size, padded, group, rows;

 private:
  const float* head(int token, int index) const {
    return args.qkv + (tokens.row + token) * args.qkv_stride + index * size;
  }

  __attribute__((noinline)) void rotate(int token, int head_index, const float* norm,
                                        float* rotated) const {
    const int half = size / 2;
    const float* input = head(token, head_index);
    const float* rotation = args.batch.rotation + int64_t{tokens.row + token} * size;
    const float scale = norm ? inverse_rms(input, size, args.heads.epsilon) : 1;
    for (int i = 0; i < half; i += kLanes) {
      const int left = half - i;
      const auto normed = [&](int at) INLINE_LAMBDA {
        const Floats value = load_some(input + at, left);
        return norm ? value * scale * load_some(norm + at, left) : value;
      };
      const Floats x = normed(i), y = normed(half + i);
      const Floats cos = load_some(rotation + i, left), sin = load_some(rotation + half + i, left);
      store_some(rotated + i, x * cos - y * sin, left);
      store_some(rotated + half + i, y * cos + x * sin, left);
    }
    for (int i = size; i < padded; ++i) rotated[i] = 0;
  }
};

}  // namespace
}  // namespace plimsoll
