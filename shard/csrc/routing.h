// From a router's logits to each token's experts.
#pragma once

#include "kernels.h"
#include "simd.h"
#include "thread_pool.h"

namespace plimsoll {
namespace {

// Keys are at least this, so that -inf can mark those that are out of the running.
constexpr float kLowestKey = -__FLT_MAX__;

// Returns the index of the first of the highest keys, and marks it as taken.
inline int take_best(float* keys, int count) {
  Floats highest = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    highest = max(load_some(keys + i, count - i, -kInfinity), highest);
  }
  int best = 0;
  for (const float key = max_lanes(highest); keys[best] != key;) ++best;
  keys[best] = -kInfinity;
  return best;
}

inline void score_experts(const Routing& routing, const float* logits, int count, float* scores) {
  if (routing.is_sigmoid) {
    for (int e = 0; e < count; e += kLanes) {
      store(scores + e, sigmoid(load_some(logits + e, count - e)));
    }
    return;
  }
  float max_logit = logits[0];
  for (int e = 1; e < count; ++e) max_logit = max(logits[e], max_logit);
  Floats totals{};
  for (int e = 0; e < count; e += kLanes) {
    const Floats score = exp(load_some(logits + e, count - e, -kInfinity) - max_logit);
    store(scores + e, score);
    totals += score;
  }
  const float total = sum_lanes(totals);
  for (int e = 0; e < count; e += kLanes) store(scores + e, load(scores + e) / total);
}

// Takes the experts of all but the best groups out of the running.
inline void keep_top_groups(const Routing& routing, int count, float* keys, float* group_keys) {
  const int size = count / routing.groups;
  for (int g = 0; g < routing.groups; ++g) {
    float first = kLowestKey, second = kLowestKey;
    for (const float* key = keys + g * size; key < keys + (g + 1) * size; ++key) {
      second = max(second, min(first, *key));
      first = max(first, *key);
    }
    group_keys[g] = max(first + second, kLowestKey);
  }
  for (int i = 0; i < routing.top_groups; ++i) take_best(group_keys, routing.groups);
  for (int e = 0; e < count; ++e) {
    if (group_keys[e / size] != -kInfinity) keys[e] = -kInfinity;
  }
}

// Logits that are not finite give weights that are not, and still distinct experts that exist.
inline void route_row(const RoutingArgs& args, int row) {
  const Routing& routing = args.routing;
  const int count = args.expert_count, padded = round_up(count, kLanes);
  int32_t* ids = args.expert_ids + row * args.id_stride;
  float* weights = args.expert_weights + row * args.weight_stride;
  auto* scores = static_cast<float*>(thread_scratch((2 * padded + routing.groups) * sizeof(float)));
  float* keys = scores + padded;

  score_experts(routing, args.logits + row * args.logit_stride, count, scores);
  for (int e = 0; e < count; e += kLanes) {
    Floats key = load(scores + e);
    if (routing.score_bias) key += load_some(routing.score_bias + e, count - e);
    store(keys + e, max(key, splat(kLowestKey)));  // NaN becomes the lowest
  }
  if (routing.groups > 1) keep_top_groups(routing, count, keys, keys + padded);
  float total = 0;
  for (int i = 0; i < routing.top_k; ++i) {
    ids[i] = take_best(keys, count);
    total += weights[i] = scores[ids[i]];
  }
  for (int i = 0; i < routing.top_k; ++i) {
    if (routing.normalises) weights[i] /= total + 1e-20f;
    weights[i] *= routing.scale * (routing.expert_scales ? routing.expert_scales[ids[i]] : 1);
  }
}

inline void top_k(const RoutingArgs& args) {
  parallel_for_rows(args.rows, [&](int row) { route_row(args, row); });
}

}  // namespace
}  // namespace plimsoll
