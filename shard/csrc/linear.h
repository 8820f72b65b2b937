// Matmuls with a packed weight matrix, and embedding lookups in one.
#pragma once

#include "dense.h"
#include "quantized.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

constexpr int kTaskRows = 96;

inline bool is_gated(Epilogue epilogue) {
  return epilogue == Epilogue::gated_silu || epilogue == Epilogue::gated_gelu_tanh ||
         epilogue == Epilogue::gated_clamped_swiglu;
}

// gpt-oss's activation. spec/layers/mlp.py gives the formula.
INLINE Floats clamped_swiglu(Floats gate, Floats up) {
  constexpr float kAlpha = 1.702f, kLimit = 7;
  gate = min(splat(kLimit), gate);
  return gate * sigmoid(gate * kAlpha) * (max(splat(-kLimit), min(splat(kLimit), up)) + 1.f);
}

template <class F>
Floats load_activations(const typename F::Activation* from, int count) {
  Floats values{};
  for (int i = 0; i < min(count, kLanes); ++i) values[i] = F::Unpacked::widen(from[i]);
  return values;
}

template <class F>
void store_row(const LinearArgs& args, int panel, int64_t row, const float* sums) {
  const float *bias = args.weights->bias, *scales = args.weights->row_scales;
  const int outputs = args.weights->n;
  const auto result = [&](int i) INLINE_LAMBDA {
    const Floats sum = scales ? load(sums + i) * load(scales + panel * kPanel + i) : load(sums + i);
    return bias ? sum + load(bias + panel * kPanel + i) : sum;
  };
  const Epilogue epilogue = args.epilogue;
  if (epilogue == Epilogue::store) {
    float* output = static_cast<float*>(args.output) + row * args.output_stride;
    for (int i = 0, at = panel * kPanel; i < kPanel; i += kLanes, at += kLanes) {
      store_some(output + at, result(i), outputs - at);
    }
    return;
  }
  auto* output = static_cast<typename F::Activation*>(args.output) + row * args.output_stride;
  const bool is_silu = epilogue == Epilogue::gated_silu || epilogue == Epilogue::silu;
  const int width = is_gated(epilogue) ? kPanel / 2 : kPanel;
  for (int i = 0, at = panel * width; i < width; i += kLanes, at += kLanes) {
    Floats value = result(i);
    if (epilogue == Epilogue::multiply_output) {
      value *= load_activations<F>(output + at, outputs - at);
    } else if (epilogue == Epilogue::gated_clamped_swiglu) {
      value = clamped_swiglu(value, result(width + i));
    } else if (epilogue == Epilogue::relu2) {
      value *= max(Floats{}, value);
    } else {
      value = is_silu ? silu(value) : gelu_tanh(value);
      if (is_gated(epilogue)) value *= result(width + i);
    }
    store_some(output + at, F::to_activations(value), outputs - at);
  }
}

// A task is up to kTaskRows rows times one panel. The tasks of a panel follow each other.
inline int count_tasks(const LinearArgs& args) {
  const int width = is_gated(args.epilogue) ? kPanel / 2 : kPanel;
  return ceil_div(args.weights->n, width) * ceil_div(args.rows, kTaskRows);
}

template <class F, class E = typename F::Unpacked>
auto choose_matmul(Code code) {
  if (code == Code::int4) return matmul_quantized<E, IntegerCodes<E, 4>>;
  if (code == Code::int8) return matmul_quantized<E, IntegerCodes<E, 8>>;
  if (code == Code::fp4) return matmul_quantized<E, Fp4Codes<E>>;
  return code == Code::fp8 ? matmul_quantized<E, Fp8Codes<E>> : matmul_dense<F>;
}

// The input has been permuted by now.
template <class F>
void run_task(const LinearArgs& args, int task) {
  const int row_blocks = ceil_div(args.rows, kTaskRows);
  const int panel = task / row_blocks, block = task % row_blocks;
  const int tiles = ceil_div(args.rows, kMaxTileRows);
  const int first_row = tiles * block / row_blocks * kMaxTileRows;
  const int rows = min(args.rows, tiles * (block + 1) / row_blocks * kMaxTileRows) - first_row;
  const auto* input =
      static_cast<const typename F::Activation*>(args.input) + first_row * args.input_stride;
  const auto matmul = choose_matmul<F>(args.weights->code);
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

template <class F>
void headwise_linear(const HeadwiseArgs& args) {
  const auto matmul = [&](int head) {
    const Weights* weights = args.weights + head;
    const auto* input = static_cast<const typename F::Activation*>(args.input) +
                        head * (args.copied + weights->k) + args.copied;
    float* output = args.output + head * (args.copied + weights->n) + args.copied;
    return LinearArgs{weights, input,              args.input_stride, args.rows,
                      output,  args.output_stride, Epilogue::store,   nullptr};
  };
  const int tasks = count_tasks(matmul(0));
  parallel_for(args.heads * tasks, [&](int task) {
    const LinearArgs head = matmul(task / tasks);
    run_task<F>(head, task % tasks);
    for (int row = 0; task % tasks == 0 && row < args.rows; ++row) {
      const auto* from = static_cast<const typename F::Activation*>(head.input);
      float* to = static_cast<float*>(head.output) + row * args.output_stride;
      for (int i = -args.copied; i < 0; ++i) {
        to[i] = F::Unpacked::widen(from[row * args.input_stride + i]);
      }
    }
  });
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
