// The threads that every kernel shares. One caller at a time.
#pragma once

#include <cstddef>

namespace plimsoll {

// Counts the caller, which works too.
void set_thread_count(int count);
int thread_count();

// Runs task(context, i) for each i below count. Each thread takes a contiguous range in order, so
// that it can prefetch, and then helps with the others', so that a preempted thread costs little.
void run_tasks(int count, void (*task)(const void*, int), const void* context);

// Memory private to the calling thread, aligned to a cache line, valid until its next call.
void* thread_scratch(size_t bytes);

template <class Task>
static void parallel_for(int count, const Task& task) {
  run_tasks(
      count, [](const void* context, int i) { (*static_cast<const Task*>(context))(i); }, &task);
}

// For light work, of which a few rows are not worth another thread's time.
template <class Task>
static void parallel_for_rows(int rows, const Task& task) {
  constexpr int kRows = 16;
  parallel_for((rows + kRows - 1) / kRows, [&](int i) {
    for (int row = i * kRows; row < rows && row < (i + 1) * kRows; ++row) task(row);
  });
}

}  // namespace plimsoll
