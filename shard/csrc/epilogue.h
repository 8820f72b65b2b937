// What a matmul does with its sums: scales, a bias and an activation.
#pragma once

#include "formats.h"
#include "kernels.h"

namespace plimsoll {
namespace {

constexpr bool is_gated(Epilogue epilogue) {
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
INLINE void store_rows(Epilogue epilogue, const LinearArgs& args, int panel, int64_t first_row,
                       int rows, const float* sums) {
  const float *bias = args.weights->bias, *scales = args.weights->row_scales;
  const int width = is_gated(epilogue) ? kPanel / 2 : kPanel;
  const int outputs = args.weights->n - panel * width;
  const int64_t stride = args.output_stride;
  void* const start = args.output;
  const auto result = [&](int i) INLINE_LAMBDA {
    const Floats sum = scales ? load(sums + i) * load(scales + panel * kPanel + i) : load(sums + i);
    return bias ? sum + load(bias + panel * kPanel + i) : sum;
  };
  const bool is_silu = epilogue == Epilogue::gated_silu || epilogue == Epilogue::silu;
  for (int64_t row = first_row; row < first_row + rows; ++row, sums += kPanel) {
    const int64_t offset = row * stride + panel * width;
    auto* output = static_cast<typename F::Activation*>(start) + offset;
    for (int i = 0; i < width; i += kLanes) {
      Floats value = result(i);
      if (epilogue == Epilogue::store) {
        store_some(static_cast<float*>(start) + offset + i, value, outputs - i);
        continue;
      }
      if (epilogue == Epilogue::multiply_output) {
        value *= load_activations<F>(output + i, outputs - i);
      } else if (epilogue == Epilogue::gated_clamped_swiglu) {
        value = clamped_swiglu(value, result(width + i));
      } else if (epilogue == Epilogue::relu2) {
        value *= max(Floats{}, value);
      } else {
        value = is_silu ? silu(value) : gelu_tanh(value);
        if (is_gated(epilogue)) value *= result(width + i);
      }
      store_some(output + i, F::to_activations(value), outputs - i);
    }
  }
}

// Writes some rows of one panel to the output.
template <class F>
void run_epilogue(const LinearArgs& args, int panel, int first_row, int rows, const float* sums) {
  const auto run = [&](Epilogue epilogue) INLINE_LAMBDA {
    store_rows<F>(epilogue, args, panel, first_row, rows, sums);
  };
  // The commonest get loops with no other choice in them.
  if (args.epilogue == Epilogue::store) return run(Epilogue::store);
  if (args.epilogue == Epilogue::gated_silu) return run(Epilogue::gated_silu);
  run(args.epilogue);
}

}  // namespace
}  // namespace plimsoll
