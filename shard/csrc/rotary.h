// The cosines and sines of rotary position embedding.
#pragma once

#include "kernels.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

// The angle is rounded to float32, as in transformers. It can reach a million radians, so the C
// library takes it from there: its range reduction is exact, and a vector polynomial's is not.
inline void rotary_angles(const RotaryArgs& args) {
  parallel_for_rows(args.rows, [&](int row) {
    const float position = args.positions[row * args.position_stride];
    float* output = args.output + row * args.output_stride;
    for (int i = 0; i < args.frequency_count; ++i) {
      const float angle = position * args.frequencies[i];
      const float cos = __builtin_cosf(angle), sin = __builtin_sinf(angle);
      output[i] = cos * args.gain;
      output[args.frequency_count + i] = sin * args.gain;
    }
  });
}

}  // namespace
}  // namespace plimsoll
