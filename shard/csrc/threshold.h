// Finds the threshold of a top-k, top-p or typical-p filter by bisection, without sorting. Each
// token has a distance from the filter's centre, and an amount (1, or its probability). Tokens drop
// out as soon as they are known to lie on either side, so the later passes are over very few.
#pragma once

#include "simd.h"

namespace plimsoll {
namespace {

class ThresholdSearch {
 public:
  // Takes over each token's distance and amount. The arrays are whole vectors, with one to spare.
  ThresholdSearch(float* distances, float* amounts, int count)
      : distances_(distances), amounts_(amounts), count_(count) {}

  // The least distance within which the amounts add up to `target`, and to more than nothing.
  float find(float target) {
    Bound low{0, 0, 0}, high{kInfinity, 0, count_};
    float dropped = 0;
    for (int pass = 0; bits(high.distance) - bits(low.distance) > 1; ++pass) {
      Bound trial = measure(next_pivot(low.distance, high.distance, pass));
      trial.amount += dropped;
      (trial.amount < target || trial.amount == 0 ? low : high) = trial;
      if (2 * (high.count - low.count) > count_) continue;
      keep_between(low.distance, high.distance);
      if (count_ <= 1) return count_ == 1 ? distances_[0] : low.distance;
      dropped = low.amount;
      low.count = 0;
      high.count = count_;
    }
    return low.distance;
  }

 private:
  // What is nearer than some distance.
  struct Bound {
    float distance, amount;
    int count;
  };

  static uint32_t bits(float value) { return load<uint32_t>(&value); }

  // Most thresholds are a few units away. Failing that, distances are ordered as their bits are,
  // and halving those settles any in 31 passes.
  static float next_pivot(float low, float high, int pass) {
    if (pass < 8) return high == kInfinity ? max(4.f, 2 * low) : (low + high) / 2;
    const uint32_t middle = (bits(low) + bits(high)) / 2;
    return load<float>(&middle);
  }

  Bound measure(float distance) const {
    Floats amounts{};
    Ints counts{};
    for (int i = 0; i < count_; i += kLanes) {
      const Ints is_nearer = load(distances_ + i) < distance;
      amounts += is_nearer ? load(amounts_ + i) : Floats{};
      counts -= is_nearer;
    }
    int count = 0;
    for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
    return {distance, sum_lanes(amounts), count};
  }

  void keep_between(float low, float high) {
    float *const distances = distances_, *const amounts = amounts_;
    int kept = 0;
#if defined(__AVX512F__)
    for (int i = 0, count = count_; i < count; i += kLanes) {
      const Floats distance = load(distances + i), amount = load(amounts + i);
      const __mmask16 chosen = _mm512_cmp_ps_mask(distance, splat(low), _CMP_GE_OQ) &
                               _mm512_cmp_ps_mask(distance, splat(high), _CMP_LT_OQ);
      store(distances + kept, _mm512_maskz_compress_ps(chosen, distance));
      store(amounts + kept, _mm512_maskz_compress_ps(chosen, amount));
      kept += __builtin_popcount(chosen);
    }
#else
    for (int i = 0, count = count_; i < count; ++i) {
      const float distance = distances[kept] = distances[i];
      amounts[kept] = amounts[i];
      kept += bits(distance) - bits(low) < bits(high) - bits(low);
    }
#endif
    store(distances + kept, splat(kInfinity));
    count_ = kept;
  }

  float *distances_, *amounts_;
  int count_;
};

}  // namespace
}  // namespace plimsoll
