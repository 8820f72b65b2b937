// A causal depthwise convolution. A part of its state is [taps - 1][channels], oldest first.
#pragma once

#include "state.h"
#include "tile.h"

namespace plimsoll {
namespace {

template <int Taps>
void convolve_part(const ConvolutionArgs& args, const Span& span, int first_row, int part) {
  constexpr int kKept = Taps - 1;
  const Convolution filter = args.convolution;
  const int first = part * kConvolutionChannels;
  const int width = min(kConvolutionChannels, filter.channels - first);
  const StatePart state(args.cache, span, part, kKept * width);
  // The tokens before the span's first are in the state.
  const auto input = [&](int token) INLINE_LAMBDA {
    return token < 0 ? state.before + (kKept + token) * width
                     : args.input + (first_row + token) * args.input_stride + first;
  };
  for (int token = 0; token < span.length; ++token) {
    float* output = args.output + (first_row + token) * args.output_stride + first;
    const float *inputs[Taps], *ahead = input(min(token + 2, span.length - 1));
    UNROLL for (int tap = 0; tap < Taps; ++tap) inputs[tap] = input(token + tap - kKept);
    for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      __builtin_prefetch(ahead + i);
      __builtin_prefetch(output + 2 * args.output_stride + i, 1);
      Floats sum = filter.bias ? load_some(filter.bias + first + i, left) : Floats{};
      UNROLL for (int tap = 0; tap < Taps; ++tap) {
        const float* weight = filter.weight + tap * filter.channels + first;
        sum += load_some(weight + i, left) * load_some(inputs[tap] + i, left);
      }
      store_some(output + i, filter.has_silu ? silu(sum) : sum, left);
    }
  }
  for (int i = 0; i < kKept; ++i) {
    const float* kept = input(span.length - kKept + i);
    __builtin_memcpy(state.after + i * width, kept, width * sizeof(float));
  }
}

inline void convolution(const ConvolutionArgs& args) {
  const int parts = ceil_div(args.convolution.channels, kConvolutionChannels);
  with_constant<kMaxTaps>(args.convolution.taps, [&](auto taps) {
    for_each_state_part(args.spans, args.span_count, parts, args.scratch,
                        [&](const Span& span, int row, int part) {
                          convolve_part<decltype(taps)::value>(args, span, row, part);
                        });
  });
}

}  // namespace
}  // namespace plimsoll
