// Choosing a token from a row of logits.
#pragma once

#include "threshold.h"
#include "kernels.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

// The index of the first largest logit, or -1 if any is NaN or the largest is infinite.
inline int argmax(const float* logits, int count) {
  Floats best = splat(-kInfinity);
  Ints where{}, is_nan{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = load_some(logits + i, count - i, -kInfinity);
    is_nan |= value != value;
    where = value > best ? lane_numbers() + i : where;
    best = max(value, best);
  }
  const float max_logit = max_lanes(best);
  int index = count;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (is_nan[lane]) return -1;
    if (best[lane] == max_logit) index = min<int>(index, where[lane]);
  }
  return __builtin_isfinite(max_logit) ? index : -1;
}

// One row's tokens, as unnormalised probabilities. A token that is filtered out has weight 0.
class Distribution {
 public:
  Distribution(float* logits, int count, float max_logit, float temperature)
      : logits_(logits), count_(count), padded_(round_up(count, kLanes)) {
    weights_ = static_cast<float*>(thread_scratch(3 * sizeof(float) * (padded_ + kLanes)));
    for (int i = 0; i < padded_; i += kLanes) {
      const Floats scaled = (logit(i) - max_logit) / temperature;
      store_some(logits_ + i, scaled, count_ - i);
      store(weights_ + i, exp(scaled));
    }
  }

  void keep_top_k(float k) {
    keep_within(0, find_threshold(0, k, [](int) INLINE_LAMBDA { return splat(1); }));
  }

  void keep_top_p(float p) { keep_mass_around(0, p); }

  // This comes before typical_p, so the largest logit is still there, and is 0.
  void keep_min_p(float p) { keep_within(0, -__builtin_logf(p)); }

  void keep_typical(float p) {
    // A token's surprisal is as far from the entropy as its logit is from the mean logit.
    const auto weighted = [&](int i) INLINE_LAMBDA {
      return weight(i) > 0 ? weight(i) * logit(i) : Floats{};
    };
    keep_mass_around(sum(weighted) / total(), p);
  }

  // The token at which the running sum of weights, in order of id, passes `uniform` of the whole.
  int draw(float uniform) const {
    double whole = 0;
    for (int i = 0; i < padded_; i += kLanes) whole += sum_lanes(weight(i));
    double left = whole * uniform;
    int start = 0;
    for (int i = 0; i < padded_; i += kLanes) {
      const float mass = sum_lanes(weight(i));
      if (mass > 0) start = i;
      if (left < mass) break;
      left -= mass;
    }
    int token = start;
    for (int i = start; i < start + kLanes && left >= 0; ++i) {
      if (weights_[i] > 0) token = i;
      left -= weights_[i];
    }
    return token;
  }

 private:
  INLINE Floats logit(int i) const { return load_some(logits_ + i, count_ - i, -kInfinity); }
  INLINE Floats weight(int i) const { return load(weights_ + i); }

  template <class Term>
  INLINE float sum(const Term& term) const {
    Floats sums[4] = {};
    int i = 0;
    for (; i + 4 * kLanes <= padded_; i += 4 * kLanes) {
      UNROLL for (int j = 0; j < 4; ++j) sums[j] += term(i + j * kLanes);
    }
    for (; i < padded_; i += kLanes) sums[0] += term(i);
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  float total() const {
    return sum([&](int i) INLINE_LAMBDA { return weight(i); });
  }

  // Every filter keeps the tokens whose logits lie within some distance of a centre.
  INLINE Floats distance(float centre, int i) const {
    return (Floats)((Words)(logit(i) - centre) & 0x7fffffff);
  }

  // The least distance within which the tokens add up to `target`.
  template <class Amount>
  float find_threshold(float centre, float target, const Amount& amount) const {
    float *distances = weights_ + padded_, *amounts = distances + padded_ + kLanes;
    for (int i = 0; i < padded_; i += kLanes) {
      store(distances + i, distance(centre, i));
      store(amounts + i, amount(i));
    }
    return ThresholdSearch(distances, amounts, padded_).find(target);
  }

  void keep_mass_around(float centre, float share) {
    const auto mass = [&](int i) INLINE_LAMBDA { return weight(i); };
    keep_within(centre, find_threshold(centre, share * total(), mass));
  }

  void keep_within(float centre, float threshold) {
    for (int i = 0; i < padded_; i += kLanes) {
      const Ints kept = distance(centre, i) <= threshold;
      store(weights_ + i, kept ? weight(i) : Floats{});
      store_some(logits_ + i, kept ? logit(i) : splat(-kInfinity), count_ - i);
    }
  }

  float* logits_;
  int count_, padded_;
  float* weights_;
};

inline void apply_mask(float* logits, int count, const uint8_t* mask) {
  const Ints lane_bits = 1 << lane_numbers();
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    const int bits = mask[i / 8] >> i % 8 | (kLanes > 8 && left > 8 ? mask[i / 8 + 1] << 8 : 0);
    const Floats logit = load_some(logits + i, left);
    store_some(logits + i, (lane_bits & bits) != 0 ? logit : splat(-kInfinity), left);
  }
}

inline int sample_row(float* logits, int count, const SamplingParameters& params) {
  const int largest = argmax(logits, count);
  if (largest < 0 || params.temperature == 0) return largest;
  Distribution distribution(logits, count, logits[largest], params.temperature);
  if (params.top_k > 0 && params.top_k < count) distribution.keep_top_k(params.top_k);
  if (params.top_p < 1) distribution.keep_top_p(params.top_p);
  if (params.min_p > 0) distribution.keep_min_p(params.min_p);
  if (params.typical_p < 1) distribution.keep_typical(params.typical_p);
  return distribution.draw(params.uniform);
}

inline void sample(const SampleArgs& args) {
  parallel_for(args.rows, [&](int row) {
    float* logits = args.logits + row * args.logit_stride;
    SamplingParameters params;
    __builtin_memcpy(&params, args.parameters + row * args.parameter_stride, sizeof params);
    if (params.mask >= 0) {
      apply_mask(logits, args.vocab_size, args.masks + int(params.mask) * args.mask_stride);
    }
    args.tokens[row * args.token_stride] = sample_row(logits, args.vocab_size, params);
  });
}

}  // namespace
}  // namespace plimsoll
