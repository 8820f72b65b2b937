// Root-mean-square normalisation of the float32 residual stream into activations.
#pragma once

#include "formats.h"
#include "kernels.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

template <class F>
void normalise_row(const NormArgs& args, int64_t row) {
  const float* input = args.input + row * args.input_stride;
  auto* output = static_cast<typename F::Activation*>(args.output) + row * args.output_stride;
  Floats squares{};
  for (int i = 0; i < args.width; i += kLanes) {
    const Floats value = load_some(input + i, args.width - i);
    squares += value * value;
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / args.width + args.epsilon);
  for (int i = 0; i < args.width; i += kLanes) {
    const int left = args.width - i;
    const Floats value = load_some(input + i, left) * scale * load_some(args.weight + i, left);
    store_some(output + i, F::to_activations(value), left);
  }
}

template <class F>
void rms_norm(const NormArgs& args) {
  constexpr int kRowsPerTask = 16;
  parallel_for(ceil_div(args.rows, kRowsPerTask), [&](int task) {
    const int end = min(args.rows, (task + 1) * kRowsPerTask);
    for (int row = task * kRowsPerTask; row < end; ++row) normalise_row<F>(args, row);
  });
}

}  // namespace
}  // namespace plimsoll
