// Matmuls with a packed weight matrix.
#pragma once

#include "compressed.h"
#include "epilogue.h"
#include "integer.h"
#include "matmul_inputs.h"
#include "quantized.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

constexpr int kTaskRows = 96;
// A matrix of up to this many weights stays in the L3 cache while all rows are multiplied by it.
constexpr int kCachedWeights = 5 << 20;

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
      const auto for_int8 = has_points ? matmul_integer<8, true> : matmul_integer<8, false>;
      if (code == Code::int8) kernel = for_int8;
    }
    const char* bytes = reinterpret_cast<const char*>(input);
    return kernel(weights, panel, bytes, stride * sizeof(*input), rows, sums);
  }
  if constexpr (F::kPack == 2) {
    if (weights.panel_offsets != nullptr) {
      return matmul_compressed<F>(weights, panel, input, stride, rows, sums);
    }
  }
#endif
  auto kernel = matmul_dense<F>;
  if constexpr (!has_integer_inputs<F>(Code::int4)) {
    if (code == Code::int4) kernel = matmul_quantized<E, IntegerCodes<4>>;
  }
  if constexpr (!has_integer_inputs<F>(Code::int8)) {
    if (code == Code::int8) kernel = matmul_quantized<E, IntegerCodes<8>>;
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
  run_epilogue<F>(args, panel, first_row, rows, sums);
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
