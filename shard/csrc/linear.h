// Matmuls with a packed weight matrix, and embedding lookups in one.
#pragma once

#include "dense.h"
#include "quantized.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

constexpr int kTaskRows = 96;

template <class F>
void store_row(const LinearArgs& args, int panel, int64_t row, const float* sums) {
  const float* bias = args.weights->bias;
  const int outputs = args.weights->n;
  const auto biased = [&](int i) INLINE_LAMBDA {
    return bias ? load(sums + i) + load(bias + panel * kPanel + i) : load(sums + i);
  };
  if (args.epilogue != Epilogue::store) {
    constexpr int kHalf = kPanel / 2;
    auto* output = static_cast<typename F::Activation*>(args.output) + row * args.output_stride;
    for (int i = 0, at = panel * kHalf; i < kHalf; i += kLanes, at += kLanes) {
      const Floats gate = args.epilogue == Epilogue::gated_silu ? silu(biased(i))
                                                                : gelu_tanh(biased(i));
      store_some(output + at, F::to_activations(gate * biased(kHalf + i)), outputs - at);
    }
    return;
  }
  float* output = static_cast<float*>(args.output) + row * args.output_stride;
  for (int i = 0, at = panel * kPanel; i < kPanel; i += kLanes, at += kLanes) {
    store_some(output + at, biased(i), outputs - at);
  }
}

// A task is up to kTaskRows rows times one panel. The tasks of a panel follow each other.
inline int count_tasks(const LinearArgs& args) {
  const int width = args.epilogue == Epilogue::store ? kPanel : kPanel / 2;
  return ceil_div(args.weights->n, width) * ceil_div(args.rows, kTaskRows);
}

// The input has been permuted by now.
template <class F>
void run_task(const LinearArgs& args, int task) {
  using E = typename F::Unpacked;
  const int row_blocks = ceil_div(args.rows, kTaskRows);
  const int panel = task / row_blocks, block = task % row_blocks;
  const int tiles = ceil_div(args.rows, kMaxTileRows);
  const int first_row = tiles * block / row_blocks * kMaxTileRows;
  const int rows = min(args.rows, tiles * (block + 1) / row_blocks * kMaxTileRows) - first_row;
  const auto* input =
      static_cast<const typename F::Activation*>(args.input) + first_row * args.input_stride;
  const auto matmul = args.weights->bits == 0   ? matmul_dense<F>
                        : args.weights->bits == 4 ? matmul_quantized<E, 4>
                                                  : matmul_quantized<E, 8>;
  alignas(64) float sums[kTaskRows * kPanel];
  matmul(*args.weights, panel, input, args.input_stride, rows, sums);
  for (int row = 0; row < rows; ++row) {
    store_row<F>(args, panel, first_row + row, sums + row * kPanel);
  }
}

// Copies a row of activations into the order in which `weights` take them.
template <class Activation>
void permute_row(const Weights& weights, const Activation* from, Activation* to) {
  if (weights.permutation == nullptr) {
    __builtin_memcpy(to, from, weights.k * sizeof(Activation));
    return;
  }
  const int32_t* source = weights.permutation;
  for (int i = 0; i < weights.k; ++i) to[i] = source[i] < 0 ? 0 : from[source[i]];
}

template <class F>
void linear(const LinearArgs& given) {
  using Activation = typename F::Activation;
  LinearArgs args = given;
  if (args.weights->permutation != nullptr) {
    args.input = args.scratch;
    args.input_stride = args.weights->k;
    parallel_for_rows(args.rows, [&](int row) {
      permute_row(*args.weights,
                  static_cast<const Activation*>(given.input) + row * given.input_stride,
                  static_cast<Activation*>(args.scratch) + row * args.input_stride);
    });
  }
  parallel_for(count_tasks(args), [&](int task) { run_task<F>(args, task); });
}

// Reading embeddings out of the packed matrix lets a tied output layer share their memory.
template <class F>
void embedding(const EmbeddingArgs& args) {
  const Weights& weights = *args.weights;
  const int packs = ceil_div(weights.k, F::kPack);
  parallel_for(args.rows, [&](int row) {
    float* output = args.output + row * args.output_stride;
    const int id = args.ids[row * args.id_stride];
    if (id < 0 || id >= weights.n) {
      __builtin_memset(output, 0, weights.k * sizeof(float));
      return;
    }
    const auto* column = static_cast<const typename F::Stored*>(weights.panels) +
                         int64_t{id / kPanel} * packs * kPackElements<F> + id % kPanel * F::kPack;
    for (int i = 0; i < weights.k; ++i) {
      output[i] = F::widen(column[i / F::kPack * kPackElements<F> + i % F::kPack]);
    }
  });
}

}  // namespace
}  // namespace plimsoll
