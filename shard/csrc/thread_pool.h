// The threads that every kernel shares. One caller at a time.
#pragma once

#include <cstddef>

namespace plimsoll {

// Counts the caller, which works too.
void set_thread_count(int count);

// Runs task(context, i) for each i below count. Each thread takes a contiguous range in order,
// so that it can prefetch, and then helps with the others', so that a preempted thread costs little.
void run_tasks(int count, void (*task)(const void*, int), const void* context);

// Memory private to the calling thread, aligned to a cache line, valid until its next call.
void* thread_scratch(size_t bytes);

template <class Task>
static void parallel_for(int count, const Task& task) {
  run_tasks(
      count, [](const void* context, int i) { (*static_cast<const Task*>(context))(i); }, &task);
}

}  // namespace plimsoll
