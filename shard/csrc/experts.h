// A mixture of experts. The (token, expert) pairs are sorted by expert, so that an expert's weights
// are read once for all of its tokens, and not at all if it has none.
#pragma once

#include "linear.h"

namespace plimsoll {
namespace {

// Any routing makes the same number of pairs, so the layout depends only on the number of tokens.
template <class F>
struct ExpertsScratch {
  using Activation = typename F::Activation;

  ExpertsScratch(const Experts& experts, int rows, void* start)
      : end(reinterpret_cast<uintptr_t>(start)) {
    const int pair_count = rows * experts.top_k;
    input_stride = experts.input_row_bytes / sizeof(Activation);
    hidden_stride = round_up(experts.gate_ups->n, kGroupAlignment);
    output_stride = experts.downs->n;
    take(sorted_rows, pair_count);
    take(first_rows, experts.count + 1);
    take(first_tasks, experts.count + 1);
    take(inputs, pair_count * input_stride);
    take(hidden, pair_count * hidden_stride);
    take(outputs, pair_count * output_stride);
  }

  template <class T>
  void take(T*& array, int64_t count) {
    array = reinterpret_cast<T*>(end);
    end += (count * sizeof(T) + 63) / 64 * 64;
  }

  uintptr_t end;
  int64_t input_stride, hidden_stride, output_stride;
  int* sorted_rows;               // each pair's row in the three arrays below
  int *first_rows, *first_tasks;  // of each expert
  Activation* inputs;             // of either matmul, prepared for the expert's weights
  Activation* hidden;
  float* outputs;
};

template <class F>
size_t experts_scratch_bytes(const Experts& experts, int rows) {
  return ExpertsScratch<F>(experts, rows, nullptr).end;
}

inline int expert_of(const ExpertsArgs& args, int pair) {
  return args.expert_ids[pair / args.experts.top_k * args.id_stride + pair % args.experts.top_k];
}

// A counting sort.
inline void sort_by_expert(const ExpertsArgs& args, int* sorted_rows, int* first_rows) {
  const int count = args.experts.count, pair_count = args.rows * args.experts.top_k;
  for (int e = 0; e <= count; ++e) first_rows[e] = 0;
  for (int i = 0; i < pair_count; ++i) sorted_rows[i] = first_rows[expert_of(args, i) + 1]++;
  for (int e = 0; e < count; ++e) first_rows[e + 1] += first_rows[e];
  for (int i = 0; i < pair_count; ++i) sorted_rows[i] += first_rows[expert_of(args, i)];
}

// Runs the matmuls of all experts as one job. matmul_of(expert) gives the LinearArgs of each.
template <class F, class MatmulOf>
void grouped_matmul(int count, int* first_tasks, const MatmulOf& matmul_of) {
  first_tasks[0] = 0;
  for (int e = 0; e < count; ++e) first_tasks[e + 1] = first_tasks[e] + count_tasks(matmul_of(e));
  parallel_for(first_tasks[count], [&](int task) {
    int expert = 0;
    while (task >= first_tasks[expert + 1]) ++expert;
    run_task<F>(matmul_of(expert), task - first_tasks[expert]);
  });
}

template <class F>
void fused_experts(const ExpertsArgs& args) {
  const Experts& experts = args.experts;
  const int top_k = experts.top_k, pair_count = args.rows * top_k;
  const ExpertsScratch<F> at(experts, args.rows, args.scratch);
  const auto inputs = [&](int row) { return at.inputs + row * at.input_stride; };
  const auto hidden = [&](int row) { return at.hidden + row * at.hidden_stride; };
  const auto outputs = [&](int row) { return at.outputs + row * at.output_stride; };
  sort_by_expert(args, at.sorted_rows, at.first_rows);

  const auto project = [&](const Weights* matrices, Epilogue epilogue) {
    parallel_for_rows(pair_count, [&](int pair) {
      const Weights& weights = matrices[expert_of(args, pair)];
      const int row = at.sorted_rows[pair];
      // bfloat16 weights take two inputs at a time, so an odd row must end in a zero.
      if (weights.k % 2) inputs(row)[weights.k] = 0;
      if (weights.n % 2) hidden(row)[weights.n] = 0;
      const auto* input = static_cast<const typename F::Activation*>(args.input);
      prepare_row<F>(weights, input + pair / top_k * args.input_stride, inputs(row));
    });
    grouped_matmul<F>(experts.count, at.first_tasks, [&](int e) {
      const int first = at.first_rows[e], rows = at.first_rows[e + 1] - first;
      return LinearArgs{matrices + e,  inputs(first),    at.input_stride, rows,
                        hidden(first), at.hidden_stride, epilogue,        nullptr};
    });
  };
  project(experts.gate_ups, experts.epilogue);
  if (experts.ups != nullptr) project(experts.ups, Epilogue::multiply_output);

  parallel_for_rows(pair_count, [&](int pair) {
    const Weights& weights = experts.downs[expert_of(args, pair)];
    const int row = at.sorted_rows[pair];
    if (is_prepared<F>(weights)) prepare_row<F>(weights, hidden(row), inputs(row));
  });
  grouped_matmul<F>(experts.count, at.first_tasks, [&](int e) {
    const int first = at.first_rows[e], rows = at.first_rows[e + 1] - first;
    const bool is_copied = is_prepared<F>(experts.downs[e]);
    const void* input = is_copied ? inputs(first) : hidden(first);
    const int64_t stride = is_copied ? at.input_stride : at.hidden_stride;
    return LinearArgs{experts.downs + e, input,           stride, rows, outputs(first),
                      at.output_stride,  Epilogue::store, nullptr};
  });

  parallel_for_rows(args.rows, [&](int token) {
    float* output = args.output + token * args.output_stride;
    const float* weights = args.expert_weights + token * args.weight_stride;
    const int* rows = at.sorted_rows + token * top_k;
    for (int i = 0, left = experts.downs->n; left > 0; i += kLanes, left -= kLanes) {
      Floats sum{};
      for (int j = 0; j < top_k; ++j) sum += load_some(outputs(rows[j]) + i, left) * weights[j];
      store_some(output + i, sum, left);
    }
  });
}

}  // namespace
}  // namespace plimsoll
