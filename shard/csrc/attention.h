// Rotary embedding, the cache write and causal attention over KV blocks.
//
// Keys are taken in segments aligned to their positions. Each segment gets a softmax of its own,
// and these are merged in order. So the memory used does not depend on the context, and the result
// depends neither on how a prompt was chunked nor on how the segments were shared among threads.
#pragma once

#include "segment.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

constexpr int kQueryRows = 48;
// With fewer portions than this for each thread, their segments are shared out instead.
constexpr int kPortionsPerThread = 4;
constexpr int kSoftmaxBytes = 1 << 20;

inline size_t attention_workspace(int rows) { return kSoftmaxBytes + rows * sizeof(Tokens); }

inline Range segments_of(Range keys) { return {keys.from / kSegment, ceil_div(keys.to, kSegment)}; }

// A portion's rotated queries, in the thread's scratch memory, and room for softmaxes beside them.
template <class F>
struct Queries {
  explicit Queries(const Portion<F>& portion) : size(portion.padded) {
    const int softmax_floats = (kMaxTileRows + portion.rows) * Softmax::floats(size);
    const size_t bytes = (softmax_floats + portion.rows * size) * sizeof(float);
    spare = {static_cast<float*>(thread_scratch(bytes)), size};
    rotated = reinterpret_cast<typename F::Activation*>(spare.mixed + softmax_floats);
    for (int row = 0; row < portion.rows; ++row) {
      portion.rotate_query(row, spare.mixed);
      for (int i = 0; i < size; i += kLanes) {
        store(rotated + row * size + i, F::to_activations(load(spare.mixed + i)));
      }
    }
  }

  const typename F::Activation* operator[](int row) const { return rotated + row * size; }

  int size;
  Softmax spare;  // for a tile, and then for each row
  typename F::Activation* rotated;
};

template <class F>
void write_output(const Portion<F>& portion, Softmax wholes) {
  for (int row = 0; row < portion.rows; ++row) {
    const float scale = 1 / sum_lanes(load(wholes[row].totals()));
    typename F::Activation* output = portion.output(row);
    for (int i = 0; i < portion.size; i += kLanes) {
      const Floats value = load(wholes[row].mixed + i) * scale;
      store_some(output + i, F::to_activations(value), portion.size - i);
    }
  }
}

template <class F>
void merge_rows(const Segment<F>& segment, int first, int rows, Softmax parts, Softmax wholes) {
  for (int r = 0; r < rows; ++r) {
    if (!segment.visible(first + r).is_empty()) wholes[first + r].merge(parts[r]);
  }
}

template <class F>
void attend_alone(const Portion<F>& portion) {
  const Queries<F> queries(portion);
  const Softmax parts = queries.spare, wholes = parts[kMaxTileRows];
  for (int row = 0; row < portion.rows; ++row) wholes[row].clear();
  const Range segments = segments_of(portion.visible());
  for (int index = segments.from; index < segments.to; ++index) {
    const Segment<F> segment(portion, index);
    for_each_tile(portion.rows, [&](auto height, int row) {
      segment.template attend<decltype(height)::value>(row, queries[row], parts);
      merge_rows(segment, row, height.value, parts, wholes);
    });
  }
  write_output(portion, wholes);
}

// Makes a task of each segment, as many at a time as the workspace holds. Returns false, having
// done nothing, where there is nothing to share or no room.
template <class F, class Portions>
bool attend_together(int count, const Portions& portion_at, void* workspace) {
  int rows = 0, most = 0;
  for (int p = 0; p < count; ++p) {
    const Range segments = segments_of(portion_at(p).visible());
    rows = max(rows, portion_at(p).rows);
    most = max(most, segments.to - segments.from);
  }
  const Softmax all{static_cast<float*>(workspace), portion_at(0).padded};
  const int room = kSoftmaxBytes / sizeof(float) / Softmax::floats(all.size) / (count * rows);
  const int ways = min(most, room - 1);
  if (ways < 2) return false;
  const auto wholes = [&](int p) { return all[p * (ways + 1) * rows]; };
  const auto parts = [&](int p, int way) { return wholes(p)[(way + 1) * rows]; };

  for (int done = 0; done < most; done += ways) {
    parallel_for(count * ways, [&](int task) {
      const int p = task / ways, way = task % ways;
      const Portion<F> portion = portion_at(p);
      const Range segments = segments_of(portion.visible());
      if (segments.from + done + way >= segments.to) return;
      const Queries<F> queries(portion);
      const Segment<F> segment(portion, segments.from + done + way);
      for_each_tile(portion.rows, [&](auto height, int row) {
        segment.template attend<decltype(height)::value>(row, queries[row], parts(p, way)[row]);
      });
    });
    parallel_for(count, [&](int p) {
      const Portion<F> portion = portion_at(p);
      const int first = segments_of(portion.visible()).from + done;
      for (int row = 0; done == 0 && row < portion.rows; ++row) wholes(p)[row].clear();
      for (int way = 0; way < ways; ++way) {
        merge_rows(Segment<F>(portion, first + way), 0, portion.rows, parts(p, way), wholes(p));
      }
      if (done + ways >= most) write_output(portion, wholes(p));
    });
  }
  return true;
}

template <class F>
void attention(const AttentionArgs& args) {
  if (args.rows == 0) return;
  auto* parts = reinterpret_cast<Tokens*>(static_cast<char*>(args.workspace) + kSoftmaxBytes);
  int part_count = cut_spans(args.batch, kBlockTokens, parts);
  const auto portion_at = [&](int index) {
    return Portion<F>(args, parts[index % part_count], index / part_count);
  };
  // All writes come first: a span may read blocks that another span of the same step fills.
  parallel_for(part_count * args.heads.kv, [&](int index) { portion_at(index).write_cache(); });

  const int tokens = max(1, kQueryRows * args.heads.kv / args.heads.queries);
  part_count = cut_spans(args.batch, tokens, parts);
  const int count = part_count * args.heads.kv, threads = thread_count();
  const bool is_few = threads > 1 && count < kPortionsPerThread * threads;
  if (is_few && attend_together<F>(count, portion_at, args.workspace)) return;
  parallel_for(count, [&](int index) { attend_alone(portion_at(index)); });
}

}  // namespace
}  // namespace plimsoll
