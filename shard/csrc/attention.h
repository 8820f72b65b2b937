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

// Consecutive parts of a step that start with the same blocks, such as those of a system prompt,
// and read them together.
struct Company {
  const Tokens* members;
  int count;
  int shared_segments;
};

inline size_t attention_workspace(int rows) {
  return kSoftmaxBytes + rows * (sizeof(Tokens) + sizeof(Company));
}

// How many whole segments before their own tokens the two have in common.
inline int count_shared_segments(const Tokens& a, const Tokens& b) {
  const int most = min(a.position, b.position) / kBlockTokens;
  int blocks = 0;
  while (blocks < most && a.table[blocks] == b.table[blocks]) ++blocks;
  return blocks / kSegmentBlocks;
}

// Returns the number of companies. Each has at most `most_tokens`, or else a single member.
inline int form_companies(const Tokens* parts, int count, int most_tokens, Company* companies) {
  Company* last = companies;
  *last = {parts, 1, 0};
  for (const Tokens* part = parts + 1; part < parts + count; ++part) {
    const bool fits = part->row + part->count - last->members->row <= most_tokens;
    const int shared = fits ? count_shared_segments(*last->members, *part) : 0;
    if (shared > 0 && shared >= last->shared_segments) {
      if (last->count++ == 1) last->shared_segments = shared;
    } else {
      *++last = {part, 1, 0};
    }
  }
  return last - companies + 1;
}

// Rotated queries, in the thread's scratch memory, and room for softmaxes beside them.
template <class F>
struct Queries {
  Queries(int rows, int size) : size(size) {
    const int softmax_floats = (kMaxTileRows + rows) * Softmax::floats(size);
    const size_t bytes = (softmax_floats + rows * size) * sizeof(float);
    spare = {static_cast<float*>(thread_scratch(bytes)), size};
    rotated = reinterpret_cast<typename F::Activation*>(spare.mixed + softmax_floats);
  }

  void append(const Portion<F>& portion) {
    portion.prefetch_heads(portion.kv_head * portion.group, portion.group);
    for (int row = 0; row < portion.rows; ++row, ++count) {
      portion.rotate_query(row, spare.mixed);
      for (int i = 0; i < size; i += kLanes) {
        store(rotated + count * size + i, F::to_activations(load(spare.mixed + i)));
      }
    }
  }

  const typename F::Activation* operator[](int row) const { return rotated + row * size; }

  int size, count = 0;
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
void merge_rows(const Portion<F>& portion, int segment, Range rows, Softmax parts, Softmax wholes) {
  for (int row = rows.from; row < rows.to; ++row) {
    if (within_segment(portion.visible(row), segment * kSegment).is_empty()) continue;
    wholes[row].merge(parts[row - rows.from]);
  }
}

template <class F>
void attend_company(const AttentionArgs& args, const Company& company, int kv_head,
                    const Portion<F>& next) {
  const auto member = [&](int m) { return Portion<F>(args, company.members[m], kv_head); };
  const Portion<F> leader = member(0);
  const Tokens& last = company.members[company.count - 1];
  Queries<F> queries((last.row + last.count - leader.tokens.row) * leader.group, leader.padded);
  for (int m = 0; m < company.count; ++m) queries.append(member(m));
  const Softmax parts = queries.spare, wholes = parts[kMaxTileRows];
  for (int row = 0; row < queries.count; ++row) wholes[row].clear();

  const auto attend = [&](const Portion<F>& portion, int first_row, int rows, Range segments,
                          const Sequel<F>& sequel) {
    for (int index = segments.from; index < segments.to; ++index) {
      const Segment<F> segment(portion, index, sequel);
      for_each_tile(rows, [&](auto height, int row) {
        segment.template attend<decltype(height)::value>(row, queries[first_row + row], parts);
        merge_rows(portion, index, {row, row + height.value}, parts, wholes[first_row]);
      });
    }
  };
  // Rows beyond the leader's own count as later tokens of it, and so see all of what is shared.
  const int shared = company.shared_segments;
  if (shared > 0) attend(leader, 0, queries.count, {0, shared}, {next, 0});
  for (int m = 0, first_row = 0; m < company.count; ++m) {
    const Portion<F> portion = member(m);
    const Range all = segments_of(portion.visible());
    const Sequel<F> sequel =
        m + 1 < company.count ? Sequel<F>(member(m + 1), shared * kSegment) : Sequel<F>(next, 0);
    attend(portion, first_row, portion.rows, {max(shared, all.from), all.to}, sequel);
    write_output(portion, wholes[first_row]);
    first_row += portion.rows;
  }
}

// Makes a task of each segment, as many at a time as the workspace holds. Returns false, having
// done nothing, where there is nothing to share or no room.
template <class F, class Portions>
bool attend_by_segment(int count, const Portions& portion_at, void* workspace) {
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
      Queries<F> queries(portion.rows, portion.padded);
      queries.append(portion);
      const Sequel<F> sequel(portion_at((p + 1) % count), 0);
      const Segment<F> segment(portion, segments.from + done + way, sequel);
      for_each_tile(portion.rows, [&](auto height, int row) {
        segment.template attend<decltype(height)::value>(row, queries[row], parts(p, way)[row]);
      });
    });
    parallel_for(count, [&](int p) {
      const Portion<F> portion = portion_at(p);
      const int first = segments_of(portion.visible()).from + done;
      for (int row = 0; done == 0 && row < portion.rows; ++row) wholes(p)[row].clear();
      for (int way = 0; way < ways; ++way) {
        merge_rows(portion, first + way, {0, portion.rows}, parts(p, way), wholes(p));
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
  if (is_few && attend_by_segment<F>(count, portion_at, args.workspace)) return;

  // Companies must leave enough tasks for the threads. A window hides what sequences share.
  const int fair_share = args.rows * args.heads.kv / (kPortionsPerThread * threads);
  const int most_tokens = args.heads.window > 0 ? 0 : min(tokens, fair_share);
  auto* companies = reinterpret_cast<Company*>(parts + args.rows);
  const int company_count = form_companies(parts, part_count, most_tokens, companies);
  parallel_for(company_count * args.heads.kv, [&](int task) {
    const Company& company = companies[task % company_count];
    const int kv_head = task / company_count;
    const int next = kv_head * part_count + (company.members - parts) + company.count;
    attend_company(args, company, kv_head, portion_at(next % count));
  });
}

}  // namespace
}  // namespace plimsoll
