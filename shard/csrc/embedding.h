// Embedding lookups. Reading them out of the packed matrix lets a tied LM head share its memory.
#pragma once

#include "compressed.h"
#include "k_blocks.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

template <class F>
void read_dense_row(const Weights& weights, int id, float* output) {
  const int packs = ceil_div(weights.k, F::kPack);
  const auto* column = static_cast<const typename F::Stored*>(weights.panels) +
                       int64_t{id / kPanel} * packs * kPackElements<F> + id % kPanel * F::kPack;
  for (int i = 0; i < weights.k; ++i) {
    output[i] = F::widen(column[i / F::kPack * kPackElements<F> + i % F::kPack]);
  }
}

#if defined(__AVX2__)
inline void read_compressed_row(const Weights& weights, int id, float* output) {
  constexpr int kWidth = 2 * kLanes;
  CompressedLines lines(weights, id / kPanel);
  for (int first = 0; first < weights.k; first += 2 * kLinesPerWord) {
    const int count = min(2 * kLinesPerWord, weights.k - first);
    const auto read = [&](int line, const Words* words) INLINE_LAMBDA {
      const auto* pair = reinterpret_cast<const char*>(words) + id % kWidth * 4;
      for (int i = 2 * line; i < min(2 * line + 2, count); ++i) {
        output[first + i] = BFloat16::widen(load<uint16_t>(pair + i % 2 * 2));
      }
    };
    lines.read<2>(ceil_div(count, 2), id % kPanel / kWidth * kWidth, read);
  }
}
#endif

// For int8 codes in order, with neither zero points nor row scales.
inline void read_int8_row(const Weights& weights, int id, int width, float* output) {
  const int column = id % kPanel, lane = column % kLanes;
  for (KBlocks<8, 1 << 30> blocks(weights, id / kPanel); blocks.first() < weights.k;) {
    const int first = blocks.first();
    const KBlock block = blocks.next();
    const float scale = load_scales(block.scales, block.scale_type, column - lane)[lane];
    const auto* codes = reinterpret_cast<const uint8_t*>(block.lines) + 4 * column;
    for (int i = 0; i < min(block.k, width - first); ++i) {
      output[first + i] = (codes[i / 4 * 4 * kPanel + i % 2 * 2 + i / 2 % 2] - 128) * scale;
    }
  }
}

template <class F>
void embedding(const EmbeddingArgs& args) {
  const Weights& weights = *args.weights;
  parallel_for(args.rows, [&](int row) {
    float* output = args.output + row * args.output_stride;
    const int id = args.ids[row * args.id_stride];
    if (id < 0 || id >= weights.n) {
      __builtin_memset(output, 0, args.width * sizeof(float));
      return;
    }
    if (weights.code == Code::int8) return read_int8_row(weights, id, args.width, output);
#if defined(__AVX2__)
    if (weights.panel_offsets != nullptr) return read_compressed_row(weights, id, output);
#endif
    read_dense_row<F>(weights, id, output);
  });
}

}  // namespace
}  // namespace plimsoll
