// Writes the compressed panels that compressed.h reads.
#pragma once

#include "compressed.h"
#include "thread_pool.h"

#if defined(__AVX2__)
namespace plimsoll {
namespace {

class PanelCompressor {
 public:
  PanelCompressor(const char* dense, int lines) : dense_(dense), lines_(lines) {
    // A sample shows the common values well enough, and no choice of them can lose a bit.
    constexpr int kSampleStride = 17;
    float counts[256] = {};
    const auto* weights = reinterpret_cast<const uint16_t*>(dense);
    for (int i = 0; i < lines * 2 * kPanel; i += kSampleStride) ++counts[weights[i] >> 8];
    // The sample may miss the values near zero. They thin out fourfold with each lower high byte.
    for (int value = 254; value >= 0; --value) {
      if (value != 127 && counts[value] == 0) counts[value] = counts[value + 1] / 4;
    }
    for (uint8_t& entry : table_) {
      entry = 0;
      for (int value = 1; value < 256; ++value) {
        if (counts[value] > counts[entry]) entry = value;
      }
      counts[entry] = -1;
    }
  }

  // Returns the bytes that the panel takes. With a null `to`, it only counts them.
  int64_t write(char* to) const {
    int64_t size = compressed_header_bytes(2 * lines_);
    if (to != nullptr) {
      __builtin_memset(to, 0, size);
      __builtin_memcpy(to, table_, kTableEntries);
    }
    for (int line = 0; line < lines_; ++line) {
      const char* from = dense_ + int64_t{line} * kPlainLineBytes;
      alignas(64) char compressed[kCompressedLineBytes];
      const bool fits = compress_line(from, compressed);
      if (to != nullptr && fits) {
        __builtin_memcpy(to + size, compressed, kCompressedLineBytes);
      } else if (to != nullptr) {
        __builtin_memcpy(to + size, from, kPlainLineBytes);
        to[kTableEntries + line / 8] |= 1 << line % 8;
      }
      size += fits ? kCompressedLineBytes : kPlainLineBytes;
    }
    return size;
  }

 private:
  // Returns whether the table has all of the line's high bytes.
  INLINE bool compress_line(const char* from, char* to) const {
    typedef uint8_t AllBytes __attribute__((vector_size(sizeof(Words))));
    Words errors{}, indexes[kPanel / kLanes / 2];
    UNROLL for (int i = 0; i < kPanel / kLanes / 2; ++i, from += 2 * sizeof(Words)) {
      const Words first = load<Words>(from), second = load<Words>(from + sizeof(Words));
      store(to + i * sizeof(Words), deinterleave(first, second));
      const Words high = deinterleave(first >> 8, second >> 8);
      AllBytes found{};
      UNROLL for (uint8_t entry = 1; entry < kTableEntries; ++entry) {
        found |= (AllBytes)((AllBytes)high == table_[entry]) & entry;
      }
      indexes[i] = (Words)found;
      errors |= look_up(repeat_table(table_), indexes[i]) ^ high;
    }
    UNROLL for (int i = 0; i < kPanel / kLanes / 4; ++i) {
      store(to + 2 * kPanel + i * sizeof(Words), indexes[2 * i] | indexes[2 * i + 1] << 4);
    }
    return reduce(errors, [](auto a, auto b) INLINE_LAMBDA { return a | b; }) == 0;
  }

  const char* dense_;
  int lines_;
  uint8_t table_[kTableEntries];
};

inline void compress(const CompressArgs& args) {
  const int lines = ceil_div(args.k, 2);
  const auto panel = [&](int64_t index) {
    return PanelCompressor(static_cast<const char*>(args.panels) + index * lines * kPlainLineBytes,
                           lines);
  };
  parallel_for(args.count, [&](int i) { args.offsets[i + 1] = panel(i).write(nullptr); });
  for (int i = 0; i < args.count; ++i) args.offsets[i + 1] += args.offsets[i];
  parallel_for(args.count, [&](int i) { panel(i).write(args.target + args.offsets[i]); });
}

}  // namespace
}  // namespace plimsoll
#endif
