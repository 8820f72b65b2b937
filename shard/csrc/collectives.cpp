// Collectives among the processes of one machine, through memory that they all map.
//
// Data moves in rounds: each rank writes a piece to its own slot, all wait at a barrier, and each
// reads what it needs. Rounds alternate between two sets of slots. No rank gets two barriers ahead
// of another, so a slot is never written while it is being read.
#include <linux/futex.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace nb = nanobind;

namespace {

using Address = uintptr_t;
using Clock = std::chrono::steady_clock;

// Small enough to stay in a core's cache between being written and being read.
constexpr size_t kSlotBytes = 128 * 1024;
// Ranks usually arrive within microseconds of each other, and waking a sleeper takes far longer.
constexpr std::chrono::microseconds kSpinTime{1000};
// The deadline is counted in short sleeps, so time in which every rank was paused does not count.
constexpr timespec kSleep{0, 100'000'000};
constexpr double kSleepsPerSecond = 10;

// A new file's zeros are its first state.
struct alignas(4096) Header {
  std::atomic<uint32_t> arrivals;  // at all barriers so far, wrapping around
  alignas(64) std::atomic<uint32_t> sleepers;
};
static_assert(std::atomic<uint32_t>::is_always_lock_free && sizeof(std::atomic<uint32_t>) == 4);

class Exchange {
 public:
  Exchange(int file, int rank, int size, double seconds)
      : rank_(rank),
        size_(size),
        max_sleeps_(seconds * kSleepsPerSecond),
        bytes_(sizeof(Header) + 2 * size * kSlotBytes) {
    void* memory = MAP_FAILED;
    if (ftruncate(file, bytes_) == 0) {
      memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
    }
    if (memory == MAP_FAILED) {
      throw std::system_error(errno, std::generic_category(), "mapping the shards' shared memory");
    }
    header_ = static_cast<Header*>(memory);
  }

  Exchange(const Exchange&) = delete;
  ~Exchange() { munmap(header_, bytes_); }

  // Every rank adds in the order of the ranks, and so gets the same bits.
  template <class T>
  void sum(Address address, size_t count) {
    in_rounds(count * sizeof(T), [&](size_t offset, size_t bytes) {
      T* __restrict total = reinterpret_cast<T*>(address + offset);
      std::memcpy(slot(rank_), total, bytes);
      barrier();
      const size_t items = bytes / sizeof(T);
      // A sum of two is the same either way round, so ranks 0 and 1 begin with what they hold.
      const int held = rank_ == 1 ? 1 : 0;
      if (rank_ != held) std::memcpy(total, slot(0), bytes);
      for (int rank = 0; rank < size_; ++rank) {
        if (rank == held) continue;
        const T* __restrict part = reinterpret_cast<const T*>(slot(rank));
        for (size_t i = 0; i < items; ++i) total[i] += part[i];
      }
    });
  }

  void broadcast(Address address, size_t total_bytes) {
    in_rounds(total_bytes, [&](size_t offset, size_t bytes) {
      void* data = reinterpret_cast<void*>(address + offset);
      if (rank_ == 0) std::memcpy(slot(0), data, bytes);
      barrier();
      if (rank_ != 0) std::memcpy(data, slot(0), bytes);
    });
  }

  void gather(Address part, const std::vector<Address>& parts, size_t total_bytes) {
    in_rounds(total_bytes, [&](size_t offset, size_t bytes) {
      const void* own = reinterpret_cast<const void*>(part + offset);
      std::memcpy(rank_ == 0 ? reinterpret_cast<char*>(parts.at(0) + offset) : slot(rank_), own,
                  bytes);
      barrier();
      for (int rank = 1; rank_ == 0 && rank < size_; ++rank) {
        std::memcpy(reinterpret_cast<void*>(parts.at(rank) + offset), slot(rank), bytes);
      }
    });
  }

 private:
  template <class Round>
  void in_rounds(size_t total_bytes, const Round& round) {
    for (size_t offset = 0; offset < total_bytes; offset += kSlotBytes) {
      ++round_;
      round(offset, std::min(kSlotBytes, total_bytes - offset));
    }
  }

  char* slot(int rank) const {
    return reinterpret_cast<char*>(header_ + 1) + (round_ % 2 * size_ + rank) * kSlotBytes;
  }

  // The atomics are sequentially consistent: either the last to arrive sees a sleeper, or that
  // sleeper sees its arrival.
  void barrier() {
    const uint32_t all = round_ * size_;
    if (++header_->arrivals == all) {
      if (header_->sleepers > 0) futex(FUTEX_WAKE, INT_MAX, nullptr);
      return;
    }
    const auto all_arrived = [all](uint32_t seen) { return static_cast<int32_t>(seen - all) >= 0; };
    for (const auto until = Clock::now() + kSpinTime; Clock::now() < until;) {
      if (all_arrived(header_->arrivals)) return;
      sched_yield();  // the router, or the very rank that is late, may be waiting for this core
    }
    ++header_->sleepers;
    int64_t sleeps = 0;
    for (uint32_t seen; !all_arrived(seen = header_->arrivals); ++sleeps) {
      if (sleeps > max_sleeps_ + size_) {
        --header_->sleepers;
        throw std::runtime_error("another shard did not come to a collective in time");
      }
      futex(FUTEX_WAIT, seen, &kSleep);
    }
    --header_->sleepers;
  }

  void futex(int operation, uint32_t value, const timespec* timeout) {
    syscall(SYS_futex, &header_->arrivals, operation, value, timeout, nullptr, 0);
  }

  const int rank_, size_;
  const int64_t max_sleeps_;
  const size_t bytes_;
  Header* header_;
  uint32_t round_ = 0;
};

}  // namespace

NB_MODULE(_exchange, module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<int, int, int, double>())
      .def("sum_floats", &Exchange::sum<float>, Unlocked())
      .def("sum_integers", &Exchange::sum<int64_t>, Unlocked())
      .def("broadcast", &Exchange::broadcast, Unlocked())
      .def("gather", &Exchange::gather, Unlocked());
}
