// RMS norm of float32 rows, alone or after an addition to the residual stream.
#pragma once

#include "formats.h"
#include "kernels.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

inline float inverse_rms(const float* values, int count, float epsilon) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = load_some(values + i, count - i);
    squares += value * value;
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares) / count + epsilon);
}

template <class F>
void normalise_row(const NormArgs& args, int64_t row) {
  float* input = args.input + row * args.input_stride;
  auto* output = static_cast<typename F::Activation*>(args.output) + row * args.output_stride;
  if (args.addend != nullptr) {
    const float* addend = args.addend + row * args.addend_stride;
    for (int i = 0, left = args.width; left > 0; i += kLanes, left -= kLanes) {
      store_some(input + i, load_some(input + i, left) + load_some(addend + i, left), left);
    }
  }
  for (int first = 0, size = args.width / args.groups; first < args.width; first += size) {
    const float scale = inverse_rms(input + first, size, args.epsilon);
    for (int i = first, left = size; left > 0; i += kLanes, left -= kLanes) {
      const Floats value = load_some(input + i, left) * scale * load_some(args.weight + i, left);
      store_some(output + i, F::to_activations(value), left);
    }
  }
}

template <class F>
void rms_norm(const NormArgs& args) {
  const auto normalise = args.output == args.input ? normalise_row<Float32> : normalise_row<F>;
  parallel_for_rows(args.rows, [&](int row) { normalise(args, row); });
}

}  // namespace
}  // namespace plimsoll
