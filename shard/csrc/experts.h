// A mixture of experts. Each row's choices are sorted by expert, so that an expert's weights are
// read once for all of its rows, and not at all if it has none.
#pragma once

#include "linear.h"

namespace plimsoll {
namespace {

struct Choice {
  int expert;
  float weight;
  int place;  // among all of the step's choices, once they are sorted
};

// Any routing makes the same number of choices, so their number alone decides where things lie.
template <class F>
struct ExpertsLayout {
  using Activation = typename F::Activation;

  ExpertsLayout(const Mixture& mixture, int rows, void* workspace)
      : end(reinterpret_cast<uintptr_t>(workspace)) {
    const int count = mixture.router->outputs, choice_count = rows * mixture.per_row;
    int widest = mixture.router->depth;
    for (int e = 0; e < count; ++e) {
      widest = max(widest, mixture.gate_ups[e].depth);
      if (mixture.downs[e].order != nullptr) widest = max(widest, mixture.downs[e].depth);
    }
    input_stride = round_up(widest, kRun);
    hidden_stride = round_up(mixture.gate_ups->outputs, kRun);
    output_stride = mixture.downs->outputs;
    take(logits, int64_t{rows} * count);
    take(choices, choice_count);
    take(first_places, count + 1);
    take(first_tasks, count + 1);
    take(inputs, choice_count * input_stride);
    take(hidden, choice_count * hidden_stride);
    take(outputs, choice_count * output_stride);
  }

  template <class T>
  void take(T*& array, int64_t count) {
    array = reinterpret_cast<T*>(end);
    end += (count * sizeof(T) + 63) / 64 * 64;
  }

  uintptr_t end;
  int64_t input_stride, hidden_stride, output_stride;
  float* logits;
  Choice* choices;
  int *first_places, *first_tasks;  // of each expert
  Activation* inputs;               // of either product, in the order of the expert's weights
  Activation* hidden;
  float* outputs;
};

template <class F>
size_t experts_workspace(const Mixture& mixture, int rows) {
  return ExpertsLayout<F>(mixture, rows, nullptr).end;
}

// Logits that are not finite give weights that are not, and still name experts that exist.
inline void choose(const ExpertsArgs& args, float* logits, Choice* choices) {
  const int count = args.mixture.router->outputs, per_row = args.mixture.per_row;
  if (args.is_crowded) __builtin_memset(logits, 0, count * sizeof(float));
  float peak = logits[0];
  for (int e = 1; e < count; ++e) peak = max(logits[e], peak);
  Floats totals{};
  for (int e = 0; e < count; e += kLanes) {
    const Floats weights = exp(load_some(logits + e, count - e, -kInfinity) - peak);
    store_some(logits + e, weights, count - e);
    totals += weights;
  }
  float chosen_total = 0;
  for (int i = 0; i < per_row; ++i) {
    int best = 0;
    for (int e = 1; e < count; ++e) best = logits[e] > logits[best] ? e : best;
    choices[i] = {best, logits[best] / sum_lanes(totals), 0};
    chosen_total += choices[i].weight;
    logits[best] = -1;
  }
  if (!args.mixture.normalises) return;
  for (int i = 0; i < per_row; ++i) choices[i].weight /= chosen_total;
}

inline void sort_choices(Choice* choices, int choice_count, int* first_places, int count) {
  for (int e = 0; e <= count; ++e) first_places[e] = 0;
  for (int i = 0; i < choice_count; ++i) choices[i].place = first_places[choices[i].expert + 1]++;
  for (int e = 0; e < count; ++e) first_places[e + 1] += first_places[e];
  for (int i = 0; i < choice_count; ++i) choices[i].place += first_places[choices[i].expert];
}

// Runs product(expert) for all experts as one job.
template <class F, class Product>
void multiply_all(int count, int* first_tasks, const Product& product) {
  first_tasks[0] = 0;
  for (int e = 0; e < count; ++e) first_tasks[e + 1] = first_tasks[e] + count_tasks(product(e));
  parallel_for(first_tasks[count], [&](int task) {
    int expert = 0;
    while (task >= first_tasks[expert + 1]) ++expert;
    run_task<F>(product(expert), task - first_tasks[expert]);
  });
}

template <class F>
void experts(const ExpertsArgs& args) {
  const Mixture& mixture = args.mixture;
  const int count = mixture.router->outputs, per_row = mixture.per_row;
  const int choice_count = args.rows * per_row;
  const ExpertsLayout<F> at(mixture, args.rows, args.workspace);
  const auto inputs = [&](int place) { return at.inputs + place * at.input_stride; };
  const auto hidden = [&](int place) { return at.hidden + place * at.hidden_stride; };
  const auto outputs = [&](int place) { return at.outputs + place * at.output_stride; };

  linear<F>({mixture.router, args.input, args.input_stride, args.rows, at.logits, count,
             Epilogue::store, at.inputs});
  parallel_for_rows(args.rows, [&](int64_t row) {
    choose(args, at.logits + row * count, at.choices + row * per_row);
  });
  sort_choices(at.choices, choice_count, at.first_places, count);

  parallel_for_rows(choice_count, [&](int i) {
    const Choice& choice = at.choices[i];
    const Weights& weights = mixture.gate_ups[choice.expert];
    // Products with bfloat16 weights read in pairs, so a row of odd length ends in a zero.
    if (weights.depth % 2) inputs(choice.place)[weights.depth] = 0;
    if (weights.outputs % 2) hidden(choice.place)[weights.outputs] = 0;
    const auto* input = static_cast<const typename F::Activation*>(args.input);
    put_in_order(weights, input + i / per_row * args.input_stride, inputs(choice.place));
  });
  multiply_all<F>(count, at.first_tasks, [&](int e) {
    const int first = at.first_places[e], rows = at.first_places[e + 1] - first;
    return LinearArgs{mixture.gate_ups + e, inputs(first),    at.input_stride, rows,
                      hidden(first),        at.hidden_stride, Epilogue::gate,  nullptr};
  });

  parallel_for_rows(choice_count, [&](int i) {
    const Choice& choice = at.choices[i];
    const Weights& weights = mixture.downs[choice.expert];
    if (weights.order != nullptr) put_in_order(weights, hidden(choice.place), inputs(choice.place));
  });
  multiply_all<F>(count, at.first_tasks, [&](int e) {
    const int first = at.first_places[e], rows = at.first_places[e + 1] - first;
    const bool is_moved = mixture.downs[e].order != nullptr;
    const void* input = is_moved ? inputs(first) : hidden(first);
    const int64_t stride = is_moved ? at.input_stride : at.hidden_stride;
    return LinearArgs{mixture.downs + e, input,           stride, rows, outputs(first),
                      at.output_stride,  Epilogue::store, nullptr};
  });

  parallel_for_rows(args.rows, [&](int row) {
    float* output = args.output + row * args.output_stride;
    const Choice* choices = at.choices + row * per_row;
    for (int i = 0, left = mixture.downs->outputs; left > 0; i += kLanes, left -= kLanes) {
      Floats sum = load_some(output + i, left);
      for (int c = 0; c < per_row; ++c) {
        sum += load_some(outputs(choices[c].place) + i, left) * choices[c].weight;
      }
      store_some(output + i, sum, left);
    }
  });
}

}  // namespace
}  // namespace plimsoll
