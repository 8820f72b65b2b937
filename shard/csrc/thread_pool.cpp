#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace plimsoll {
namespace {

// Kernels follow each other within microseconds and steps within a fraction of a millisecond.
// Waking a sleeping thread takes longer than many a kernel, so workers spin for this long.
constexpr std::chrono::microseconds kSpinTime{1000};
constexpr int kSpinsBetweenYields = 256;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(const Condition& condition) {
  for (int i = 0; i < kSpinsBetweenYields; ++i) {
    if (condition()) return true;
    relax();
  }
  std::this_thread::yield();  // the router may be waiting for this core
  return false;
}

class ThreadPool {
 public:
  explicit ThreadPool(int count) : ranges_(count) {
    for (int i = 1; i < count; ++i) workers_.emplace_back([this, i] { work(i); });
  }

  ~ThreadPool() {
    stopping_ = true;
    epoch_ += 2;
    wake_sleepers();
    for (auto& worker : workers_) worker.join();
  }

  int size() const { return ranges_.size(); }

  void run(int count, void (*task)(const void*, int), const void* context) {
    const int64_t threads = ranges_.size();
    for (int64_t i = 0; i < threads; ++i) {
      ranges_[i].next.store((count * i + threads - 1) / threads, std::memory_order_relaxed);
      ranges_[i].end = (count * (i + 1) + threads - 1) / threads;
    }
    task_ = task;
    context_ = context;
    ++epoch_;
    if (sleepers_ > 0) wake_sleepers();
    drain(0);
    // Wait only for workers that joined the job, so that a descheduled one delays nobody.
    ++epoch_;
    while (!spin_until([this] { return joined_ == 0; })) {
    }
  }

 private:
  struct alignas(64) Range {
    std::atomic<int> next{0};
    int end = 0;
  };

  void drain(size_t thread) {
    for (size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(thread + i) % ranges_.size()];
      while (range.next.load(std::memory_order_relaxed) < range.end) {
        const int index = range.next.fetch_add(1, std::memory_order_relaxed);
        if (index < range.end) task_(context_, index);
      }
    }
  }

  void work(int thread) {
    for (uint64_t seen = 0; !stopping_;) {
      seen = next_epoch(seen);
      if (seen % 2 == 0) continue;
      ++joined_;
      if (epoch_ == seen) drain(thread);
      --joined_;
    }
  }

  uint64_t next_epoch(uint64_t seen) {
    const auto changed = [&] { return epoch_ != seen; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin_until(changed)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, changed);
      --sleepers_;
    }
    return epoch_;
  }

  void wake_sleepers() {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }

  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  void (*task_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<uint64_t> epoch_{0};  // odd while a job is open
  alignas(64) std::atomic<int> joined_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Never destroyed at exit: a kernel may still be running on a daemon thread.
ThreadPool* pool = nullptr;

}  // namespace

void set_thread_count(int count) {
  delete pool;
  pool = count > 1 ? new ThreadPool(count) : nullptr;
}

int thread_count() { return pool != nullptr ? pool->size() : 1; }

void run_tasks(int count, void (*task)(const void*, int), const void* context) {
  if (pool != nullptr && count > 1) return pool->run(count, task, context);
  for (int i = 0; i < count; ++i) task(context, i);
}

void* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(bytes / sizeof(Line) + 1);
  return lines.data();
}

}  // namespace plimsoll
