// A causal depthwise convolution. A part of its state is [taps - 1][channels], oldest first.
#pragma once

#include "formats.h"
#include "state.h"

namespace plimsoll {
namespace {

inline void convolve_part(const ConvolutionArgs& args, const Span& span, int first_row, int part) {
  const Convolution& filter = args.convolution;
  const int first = part * kConvolutionChannels, kept = filter.taps - 1;
  const int width = min(kConvolutionChannels, filter.channels - first);
  const StatePart state(args.cache, span, part, kept * width);
  // The tokens before the span's first are in the state.
  const auto input = [&](int token) INLINE_LAMBDA {
    return token < 0 ? state.before + (kept + token) * width
                     : args.input + (first_row + token) * args.input_stride + first;
  };
  for (int token = 0; token < span.length; ++token) {
    float* output = args.output + (first_row + token) * args.output_stride + first;
    const float* next = input(min(token + 1, span.length - 1));
    for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      __builtin_prefetch(next + i);
      Floats sum = filter.bias ? load_some(filter.bias + first + i, left) : Floats{};
      for (int tap = 0; tap <= kept; ++tap) {
        const Floats weight = load_some(filter.weight + tap * filter.channels + first + i, left);
        sum = Float32::multiply_add(sum, weight, load_some(input(token + tap - kept) + i, left));
      }
      store_some(output + i, filter.has_silu ? silu(sum) : sum, left);
    }
  }
  for (int i = 0; i < kept; ++i) {
    __builtin_memcpy(state.after + i * width, input(span.length - kept + i), width * sizeof(float));
  }
}

inline void convolution(const ConvolutionArgs& args) {
  const int parts = ceil_div(args.convolution.channels, kConvolutionChannels);
  for_each_state_part(args.spans, args.span_count, parts, args.scratch,
                      [&](const Span& span, int row, int part) {
                        convolve_part(args, span, row, part);
                      });
}

}  // namespace
}  // namespace plimsoll
