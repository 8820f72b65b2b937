// Matmuls with a packed weight matrix.
#pragma once

#include "compressed.h"
#include "integer.h"
#include "matmul_inputs.h"
#include "quantized.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

constexpr int kTaskRows = 96;
// A matrix of up to this many weights stays in the L3 cache while all rows are multiplied by it.
constexpr int kCachedWeights = 5 << 20;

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

inline int count_panels(const LinearArgs& args) {
  return ceil_div(args.weights->n, is_gated(args.epilogue) ? kPanel / 2 : kPanel);
}

// A task is up to kTaskRows rows times one panel. The tasks of a panel follow each other, so that
// it is read from memory once. For a small matrix, those of the same rows do instead.
inline int count_tasks(const LinearArgs& args) {
  return count_panels(args) * ceil_div(args.rows, kTaskRows);
}

// Leaves a row of kPanel in `sums` for each row of input.
template <class F>
void matmul(const Weights& weights, int panel, const typename F::Activation* input, int64_t stride,
            int rows, float* sums) {
  using E = typename F::Unpacked;
  const Code code = weights.code;
#if defined(__AVX2__)
  if (has_integer_inputs<F>(code)) {
    const bool has_points = weights.has_zero_points;
    auto kernel = has_points ? matmul_integer<4, true> : matmul_integer<4, false>;
    if constexpr (has_integer_inputs<F>(Code::int8)) {
      if (code == Code::int8) kernel = has_points ? matmul_integer<8, true> : matmul_integer<8, false>;
    }
    const char* bytes = reinterpret_cast<const char*>(input);
    return kernel(weights, panel, bytes, stride * sizeof(*input), rows, sums);
  }
  if constexpr (F::kPack == 2) {
    if (weights.panel_offsets) return matmul_compressed<F>(weights, panel, input, stride, rows, sums);
  }
#endif
  auto kernel = matmul_dense<F>;
  if constexpr (!has_integer_inputs<F>(Code::int4)) {
    if (code == Code::int4) kernel = matmul_quantized<E, IntegerCodes<E, 4>>;
  }
  if constexpr (!has_integer_inputs<F>(Code::int8)) {
    if (code == Code::int8) kernel = matmul_quantized<E, IntegerCodes<E, 8>>;
  }
  if (code == Code::fp4) kernel = matmul_quantized<E, Fp4Codes<E>>;
  if (code == Code::fp8) kernel = matmul_quantized<E, Fp8Codes<E>>;
  kernel(weights, panel, input, stride, rows, sums);
}

// The input has been prepared by now.
template <class F>
void run_task(const LinearArgs& args, int task) {
  const int row_blocks = ceil_div(args.rows, kTaskRows);
  const int panels = count_panels(args);
  const bool is_small = int64_t{panels} * kPanel * args.weights->k <= kCachedWeights;
  const int panel = is_small ? task % panels : task / row_blocks;
  const int block = is_small ? task / panels : task % row_blocks;
  const int tiles = ceil_div(args.rows, kMaxTileRows);
  const int first_row = tiles * block / row_blocks * kMaxTileRows;
  const int rows = min(args.rows, tiles * (block + 1) / row_blocks * kMaxTileRows) - first_row;
  const auto* input =
      static_cast<const typename F::Activation*>(args.input) + first_row * args.input_stride;
  alignas(64) float sums[kTaskRows * kPanel];
  matmul<F>(*args.weights, panel, input, args.input_stride, rows, sums);
  for (int row = 0; row < rows; ++row) {
    store_row<F>(args, panel, first_row + row, sums + row * kPanel);
  }
}

template <class F>
void linear(const LinearArgs& given) {
  using Activation = typename F::Activation;
  LinearArgs args = given;
  if (const int64_t row_bytes = prepared_row_bytes<F>(*args.weights)) {
    args.input = args.scratch;
    args.input_stride = row_bytes / sizeof(Activation);
    parallel_for_rows(args.rows, [&](int row) {
      prepare_row<F>(*args.weights,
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

}  // namespace
}  // namespace plimsoll
