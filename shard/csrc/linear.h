// Products with a packed weight matrix, and lookups of its rows.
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
  const int outputs = args.weights->outputs;
  const auto biased = [&](int i) INLINE_LAMBDA {
    return bias ? load(sums + i) + load(bias + panel * kPanel + i) : load(sums + i);
  };
  if (args.epilogue == Epilogue::gate) {
    constexpr int kHalf = kPanel / 2;
    auto* output = static_cast<typename F::Activation*>(args.output) + row * args.output_stride;
    for (int i = 0, at = panel * kHalf; i < kHalf; i += kLanes, at += kLanes) {
      const Floats gated = silu(biased(i)) * biased(kHalf + i);
      store_some(output + at, F::to_activations(gated), outputs - at);
    }
    return;
  }
  float* output = static_cast<float*>(args.output) + row * args.output_stride;
  for (int i = 0, at = panel * kPanel; i < kPanel; i += kLanes, at += kLanes) {
    Floats value = biased(i);
    if (args.epilogue == Epilogue::add) value += load_some(output + at, outputs - at);
    store_some(output + at, value, outputs - at);
  }
}

// A task is a band of rows times one panel. The bands of a panel follow each other.
inline int count_tasks(const LinearArgs& args) {
  const int width = args.epilogue == Epilogue::gate ? kPanel / 2 : kPanel;
  return ceil_div(args.weights->outputs, width) * ceil_div(args.rows, kTaskRows);
}

// The input is in the weights' order by now.
template <class F>
void run_task(const LinearArgs& args, int task) {
  using E = typename F::Expanded;
  const int bands = ceil_div(args.rows, kTaskRows), panel = task / bands, band = task % bands;
  const int tiles = ceil_div(args.rows, kMaxTileRows);
  const int first_row = tiles * band / bands * kMaxTileRows;
  const int rows = min(args.rows, tiles * (band + 1) / bands * kMaxTileRows) - first_row;
  const auto* input =
      static_cast<const typename F::Activation*>(args.input) + first_row * args.input_stride;
  const auto multiply = args.weights->bits == 0   ? multiply_dense<F>
                        : args.weights->bits == 4 ? multiply_quantized<E, 4>
                                                  : multiply_quantized<E, 8>;
  alignas(64) float sums[kTaskRows * kPanel];
  multiply(*args.weights, panel, input, args.input_stride, rows, sums);
  for (int row = 0; row < rows; ++row) {
    store_row<F>(args, panel, first_row + row, sums + row * kPanel);
  }
}

// Copies a row of activations into the order in which `weights` take them.
template <class Activation>
void put_in_order(const Weights& weights, const Activation* from, Activation* to) {
  if (weights.order == nullptr) {
    __builtin_memcpy(to, from, weights.depth * sizeof(Activation));
    return;
  }
  for (int i = 0; i < weights.depth; ++i) to[i] = weights.order[i] < 0 ? 0 : from[weights.order[i]];
}

template <class F>
void linear(const LinearArgs& given) {
  using Activation = typename F::Activation;
  LinearArgs args = given;
  if (args.weights->order != nullptr) {
    args.input = args.workspace;
    args.input_stride = args.weights->depth;
    parallel_for_rows(args.rows, [&](int row) {
      put_in_order(*args.weights,
                   static_cast<const Activation*>(given.input) + row * given.input_stride,
                   static_cast<Activation*>(args.workspace) + row * args.input_stride);
    });
  }
  parallel_for(count_tasks(args), [&](int task) { run_task<F>(args, task); });
}

// Reading embeddings out of the packed matrix lets a tied output layer share their memory.
template <class F>
void lookup(const LookupArgs& args) {
  const Weights& weights = *args.weights;
  const int groups = ceil_div(weights.depth, F::kPack);
  parallel_for(args.rows, [&](int row) {
    float* output = args.output + row * args.output_stride;
    const int id = args.ids[row];
    if (id < 0 || id >= weights.outputs) {
      __builtin_memset(output, 0, weights.depth * sizeof(float));
      return;
    }
    const auto* column = static_cast<const typename F::Stored*>(weights.panels) +
                         int64_t{id / kPanel} * groups * kGroupElements<F> + id % kPanel * F::kPack;
    for (int i = 0; i < weights.depth; ++i) {
      output[i] = F::widen(column[i / F::kPack * kGroupElements<F> + i % F::kPack]);
    }
  });
}

}  // namespace
}  // namespace plimsoll
