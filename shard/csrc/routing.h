// From a router's logits to each token's experts.
#pragma once

#include "kernels.h"
#include "simd.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

// Logits that are not finite give weights that are not, and still distinct experts that exist.
inline void route_row(const RoutingArgs& args, int row) {
  constexpr float kTaken = -1;
  const int count = args.expert_count;
  const float* logits = args.logits + row * args.logit_stride;
  int32_t* ids = args.expert_ids + row * args.id_stride;
  float* weights = args.expert_weights + row * args.weight_stride;
  auto* scores = static_cast<float*>(thread_scratch(round_up(count, kLanes) * sizeof(float)));

  float max_logit = logits[0];
  for (int e = 1; e < count; ++e) max_logit = max(logits[e], max_logit);
  Floats totals{};
  for (int e = 0; e < count; e += kLanes) {
    const Floats score = exp(load_some(logits + e, count - e, -kInfinity) - max_logit);
    store(scores + e, score);
    totals += score;
  }
  float chosen_total = 0;
  for (int i = 0; i < args.top_k; ++i) {
    int best = 0;
    while (scores[best] == kTaken) ++best;
    for (int e = best + 1; e < count; ++e) best = scores[e] > scores[best] ? e : best;
    ids[i] = best;
    weights[i] = scores[best] / sum_lanes(totals);
    chosen_total += weights[i];
    scores[best] = kTaken;
  }
  for (int i = 0; args.normalises && i < args.top_k; ++i) weights[i] /= chosen_total;
}

inline void softmax_top_k(const RoutingArgs& args) {
  parallel_for_rows(args.rows, [&](int row) { route_row(args, row); });
}

}  // namespace
}  // namespace plimsoll
