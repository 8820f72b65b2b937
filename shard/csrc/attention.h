// Rotary embedding, the cache write and causal attention over a paged KV cache.
//
// Keys are taken in segments aligned to their positions. Each segment gets a partial softmax, and
// these are merged in order. So the memory used does not depend on the context, and the result
// depends neither on how a prompt was chunked nor on how the segments were shared among threads.
#pragma once

#include "segment.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

constexpr int kQueryRows = 48;
// With fewer query tiles than this for each thread, the threads split the keys instead.
constexpr int kTilesPerThread = 4;
constexpr int kSplitKvBytes = 1 << 20;

// Consecutive chunks whose sequences start with the same blocks, such as those of a system prompt.
// They read those blocks once for all of them, as in cascade attention.
struct PrefixGroup {
  const Chunk* chunks;
  int count;
  int shared_segments;
};

inline size_t attention_scratch_bytes(int rows) {
  return kSplitKvBytes + rows * (sizeof(Chunk) + sizeof(PrefixGroup));
}

// How many whole segments before their own tokens the two have in common.
inline int count_shared_segments(const AttentionArgs& args, const Chunk& a, const Chunk& b) {
  const PagedCache& cache = args.cache;
  int shared = min(a.position, b.position) / kBlockTokens;
  for (int head = 0; head < args.heads.kv; ++head) {
    if (head > 0 && cache.places[head].table == cache.places[head - 1].table) continue;
    const int32_t* ours = block_table(cache, head, a.slot);
    const int32_t* theirs = block_table(cache, head, b.slot);
    int blocks = 0;
    while (blocks < shared && ours[blocks] == theirs[blocks]) ++blocks;
    shared = blocks;
  }
  return shared / kSegmentBlocks;
}

// Returns the number of groups. Each has at most `max_tokens`, or else a single chunk.
inline int group_by_prefix(const AttentionArgs& args, const Chunk* chunks, int count,
                           int max_tokens, PrefixGroup* groups) {
  PrefixGroup* last = groups;
  *last = {chunks, 1, 0};
  for (const Chunk* chunk = chunks + 1; chunk < chunks + count; ++chunk) {
    const bool fits = chunk->row + chunk->count - last->chunks->row <= max_tokens;
    const int shared = fits ? count_shared_segments(args, *last->chunks, *chunk) : 0;
    if (shared > 0 && shared >= last->shared_segments) {
      if (last->count++ == 1) last->shared_segments = shared;
    } else {
      *++last = {chunk, 1, 0};
    }
  }
  return last - groups + 1;
}

// Rotated queries, in the thread's scratch memory, and room for partial softmaxes beside them.
template <class F>
struct Queries {
  Queries(int rows, const QueryTile<F>& like) : size(like.padded) {
    const int softmax_floats = (kMaxTileRows + rows) * PartialSoftmax::floats(size);
    const int floats = softmax_floats + rows * size;
    const int latents = like.is_latent() ? kSegment * like.value_padded : 0;
    const size_t bytes = floats * sizeof(float) + latents * sizeof(typename F::Stored);
    softmaxes = {static_cast<float*>(thread_scratch(bytes)), like.value_padded};
    rotated = reinterpret_cast<typename F::Activation*>(softmaxes.acc + softmax_floats);
    values = reinterpret_cast<typename F::Stored*>(softmaxes.acc + floats);
  }

  void append(const QueryTile<F>& tile) {
    float* unrounded = softmaxes.acc;  // not in use yet
    tile.prefetch_heads(tile.kv_head * tile.group, tile.group);
    for (int row = 0; row < tile.rows; ++row, ++count) {
      tile.rotate_query(row, unrounded);
      for (int i = 0; i < size; i += kLanes) {
        store(rotated + count * size + i, F::to_activations(load(unrounded + i)));
      }
    }
  }

  const typename F::Activation* operator[](int row) const { return rotated + row * size; }

  int size, count = 0;
  PartialSoftmax softmaxes;  // kMaxTileRows for one segment, and then one for each row
  typename F::Activation* rotated;
  typename F::Stored* values;  // one segment's, for a latent cache
};

template <class F>
void write_output(const QueryTile<F>& tile, PartialSoftmax merged) {
  for (int row = 0; row < tile.rows; ++row) {
    float total = sum_lanes(load(merged[row].exp_sums()));
    if (const float* sinks = tile.args.heads.sinks) {
      const float sink = sinks[tile.query_head(row)];
      total += __builtin_exp2f(__builtin_fmaf(sink, kLog2E, -merged[row].max_score()));
    }
    const float scale = tile.value_scale() / F::kGain / total;
    typename F::Activation* output = tile.output(row);
    for (int i = 0; i < tile.value_size; i += kLanes) {
      const Floats value = load(merged[row].acc + i) * scale;
      store_some(output + i, F::to_activations(value), tile.value_size - i);
    }
  }
}

template <class F>
void merge_rows(const QueryTile<F>& tile, int segment, Range rows, PartialSoftmax partials,
                PartialSoftmax merged) {
  for (int row = rows.from; row < rows.to; ++row) {
    if (within_segment(tile.visible(row), segment * kSegment).is_empty()) continue;
    merged[row].merge(partials[row - rows.from]);
  }
}

template <class F>
void attend_group(const AttentionArgs& args, const PrefixGroup& group, int kv_head,
                  const QueryTile<F>& next) {
  const auto member = [&](int m) { return QueryTile<F>(args, group.chunks[m], kv_head); };
  const QueryTile<F> first = member(0);
  const Chunk& last = group.chunks[group.count - 1];
  Queries<F> queries((last.row + last.count - first.chunk.row) * first.group, first);
  for (int m = 0; m < group.count; ++m) queries.append(member(m));
  const PartialSoftmax partials = queries.softmaxes, merged = partials[kMaxTileRows];
  for (int row = 0; row < queries.count; ++row) merged[row].clear();

  const auto attend = [&](const QueryTile<F>& tile, int first_row, int rows, Range segments,
                          const NextBlocks<F>& next_blocks) {
    for (int index = segments.from; index < segments.to; ++index) {
      const Segment<F> segment(tile, index, next_blocks, queries.values);
      for_each_tile(rows, [&](auto height, int row) {
        segment.template attend<decltype(height)::value>(row, queries[first_row + row], partials);
        merge_rows(tile, index, {row, row + height.value}, partials, merged[first_row]);
      });
    }
  };
  // The other members' rows count as later tokens of the first, and so see all that is shared.
  const int shared = group.shared_segments;
  if (shared > 0) attend(first, 0, queries.count, {0, shared}, {next, 0});
  for (int m = 0, first_row = 0; m < group.count; ++m) {
    const QueryTile<F> tile = member(m);
    const Range all = segments_of(tile.visible());
    const auto next_blocks = m + 1 < group.count ? NextBlocks<F>(member(m + 1), shared * kSegment)
                                                 : NextBlocks<F>(next, 0);
    attend(tile, first_row, tile.rows, {max(shared, all.from), all.to}, next_blocks);
    write_output(tile, merged[first_row]);
    first_row += tile.rows;
  }
}

// As in flash decoding, makes a task of each segment, as many at a time as the scratch memory
// holds. Returns false, having done nothing, where there is nothing to split or no room.
template <class F, class TileAt>
bool attend_split_kv(int count, const TileAt& tile_at, void* scratch) {
  int rows = 0, max_segments = 0;
  for (int t = 0; t < count; ++t) {
    const Range segments = segments_of(tile_at(t).visible());
    rows = max(rows, tile_at(t).rows);
    max_segments = max(max_segments, segments.to - segments.from);
  }
  const PartialSoftmax all{static_cast<float*>(scratch), tile_at(0).value_padded};
  const int room = kSplitKvBytes / sizeof(float) / all.floats(all.size) / (count * rows);
  const int splits = min(max_segments, room - 1);
  if (splits < 2) return false;
  const auto merged = [&](int t) { return all[t * (splits + 1) * rows]; };
  const auto partials = [&](int t, int split) { return merged(t)[(split + 1) * rows]; };

  for (int done = 0; done < max_segments; done += splits) {
    parallel_for(count * splits, [&](int task) {
      const int t = task / splits, split = task % splits;
      const QueryTile<F> tile = tile_at(t);
      const Range segments = segments_of(tile.visible());
      if (segments.from + done + split >= segments.to) return;
      Queries<F> queries(tile.rows, tile);
      queries.append(tile);
      const NextBlocks<F> next_blocks(tile_at((t + 1) % count), 0);
      const Segment<F> segment(tile, segments.from + done + split, next_blocks, queries.values);
      const PartialSoftmax out = partials(t, split);
      for_each_tile(tile.rows, [&](auto height, int row) {
        segment.template attend<decltype(height)::value>(row, queries[row], out[row]);
      });
    });
    parallel_for(count, [&](int t) {
      const QueryTile<F> tile = tile_at(t);
      const int first = segments_of(tile.visible()).from + done;
      for (int row = 0; done == 0 && row < tile.rows; ++row) merged(t)[row].clear();
      for (int split = 0; split < splits; ++split) {
        merge_rows(tile, first + split, {0, tile.rows}, partials(t, split), merged(t));
      }
      if (done + splits >= max_segments) write_output(tile, merged(t));
    });
  }
  return true;
}

template <class F>
void attend(const AttentionArgs& args) {
  if (args.rows == 0) return;
  auto* chunks = reinterpret_cast<Chunk*>(static_cast<char*>(args.scratch) + kSplitKvBytes);
  int chunk_count = split_spans(args, kBlockTokens, chunks);
  const auto tile_at = [&](int index) {
    return QueryTile<F>(args, chunks[index % chunk_count], index / chunk_count);
  };
  // All writes come first: a span may read blocks that another span of the same step fills.
  if (args.heads.kv_projections > 0) {
    parallel_for(chunk_count * args.heads.kv, [&](int index) { tile_at(index).write_cache(); });
  }

  const int tokens = max(1, kQueryRows * args.heads.kv / args.heads.queries);
  chunk_count = split_spans(args, tokens, chunks);
  const int count = chunk_count * args.heads.kv, threads = thread_count();
  const bool is_few = threads > 1 && count < kTilesPerThread * threads;
  if (is_few && attend_split_kv<F>(count, tile_at, args.scratch)) return;

  // Groups must leave enough tasks for the threads. With a window there are none, since the first
  // entries of a block table may be stale.
  const int fair_share = args.rows * args.heads.kv / (kTilesPerThread * threads);
  const int max_tokens = args.heads.window > 0 ? 0 : min(tokens, fair_share);
  auto* groups = reinterpret_cast<PrefixGroup*>(chunks + args.rows);
  const int group_count = group_by_prefix(args, chunks, chunk_count, max_tokens, groups);
  parallel_for(group_count * args.heads.kv, [&](int task) {
    const PrefixGroup& group = groups[task % group_count];
    const int kv_head = task / group_count;
    const int next = kv_head * chunk_count + (group.chunks - chunks) + group.count;
    attend_group(args, group, kv_head, tile_at(next % count));
  });
}

template <class F>
void attention(const AttentionArgs& args) {
  using Base = typename F::Unpacked;
  const CacheFormat format = args.heads.cache_format;
  if (format == CacheFormat::model) return attend<F>(args);
  if (format == CacheFormat::float8_e4m3fn) return attend<Float8<Base, E4M3>>(args);
  attend<Float8<Base, E5M2>>(args);
}

}  // namespace
}  // namespace plimsoll
