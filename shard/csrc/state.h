// Where a span's rows and its state lie.
#pragma once

#include "kernels.h"
#include "simd.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

// One part of a state. A span starts from `before`, and leaves its last state in `after`.
struct StatePart {
  StatePart(const PagedCache& cache, const Span& span, int part, int floats) {
    const int32_t* table = block_table(cache, part, span.slot);
    const auto at = [&](int entry) {
      char* page = cache.pool + table[entry] * cache.page_bytes;
      return reinterpret_cast<float*>(page + cache.places[part].offset);
    };
    after = at(1);
    before = span.start == 0 ? after : at(0);
    if (span.start == 0) __builtin_memset(after, 0, floats * sizeof(float));
  }

  const float* before;
  float* after;
};

// Runs task(span, its first row, part) for every span and part. `scratch` has an int for each span.
template <class Task>
void for_each_state_part(const Span* spans, int span_count, int parts, void* scratch,
                         const Task& task) {
  auto* first_rows = static_cast<int*>(scratch);
  for (int i = 0, row = 0; i < span_count; row += spans[i++].length) first_rows[i] = row;
  parallel_for(span_count * parts,
               [&](int i) { task(spans[i / parts], first_rows[i / parts], i % parts); });
}

}  // namespace
}  // namespace plimsoll
