// Calls to the kernels, with their tensors' shapes checked. Tensors arrive as addresses, so nothing
// here depends on torch.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "program.h"

namespace plimsoll {

struct InstructionSet {
  std::string name;
  Kernels (*kernels)(Format);
};

// Those that this processor runs, fastest first.
inline std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back({"avx512_bf16", kernels_avx512_bf16});
  }
  if (vnni) sets.push_back({"avx512_vnni", kernels_avx512_vnni});
  if (avx512) sets.push_back({"avx512", kernels_avx512});
  if (avx2) sets.push_back({"avx2", kernels_avx2});
#endif
  sets.push_back({"portable", kernels_portable});
  return sets;
}

using Address = uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// A tensor's rows. The kernels check nothing, so a wrong shape or dtype is refused here.
struct Rows {
  Address address;
  int count, width;
  int64_t stride;
  int item_bytes;

  template <class T>
  T* expect(int rows, int columns, int bytes = sizeof(T)) const {
    if (count == rows && width == columns && item_bytes == bytes) return at<T>(address);
    throw std::invalid_argument("a kernel needs " + describe(rows, columns, bytes) + ", not " +
                                describe(count, width, item_bytes));
  }

  AnyRows any(int rows, int columns) const {
    const bool is_bfloat16 = item_bytes == 2;
    return {expect<char>(rows, columns, is_bfloat16 ? 2 : 4), stride, is_bfloat16};
  }

  const Span* spans() const { return expect<Span>(count, 3, sizeof(int32_t)); }

  Rows columns(int first, int columns) const {
    if (first < 0 || first + columns > width) {
      throw std::invalid_argument("a kernel needs more than " + describe(count, width, item_bytes));
    }
    return {address + first * item_bytes, count, columns, stride, item_bytes};
  }

  static std::string describe(int rows, int columns, int bytes) {
    using std::to_string;
    return to_string(rows) + " x " + to_string(columns) + " " + to_string(bytes) + "-byte elements";
  }
};

// Packed weights, and how many inputs they have without padding.
struct Matrix {
  Weights weights;
  int inputs;
};

// Owns the arrays that an Experts points to.
struct ExpertMatrices {
  ExpertMatrices(const std::vector<Matrix>& gate_up, const std::vector<Matrix>& up,
                 const std::vector<Matrix>& down, int top_k, Epilogue epilogue,
                 int64_t input_row_bytes)
      : top_k(top_k), epilogue(epilogue), input_row_bytes(input_row_bytes) {
    for (const Matrix& matrix : gate_up) gate_ups.push_back(matrix.weights);
    for (const Matrix& matrix : up) ups.push_back(matrix.weights);
    for (const Matrix& matrix : down) downs.push_back(matrix.weights);
  }

  Experts experts() const {
    const Weights* separate = ups.empty() ? nullptr : ups.data();
    const int count = downs.size();
    return {gate_ups.data(), separate, downs.data(), count, top_k, epilogue, input_row_bytes};
  }

  std::vector<Weights> gate_ups, ups, downs;
  int top_k;
  Epilogue epilogue;
  int64_t input_row_bytes;
};

// Owns the array that a HeadwiseArgs points to.
struct HeadMatrices {
  HeadMatrices(const std::vector<Matrix>& matrices, int copied) : copied(copied) {
    for (const Matrix& matrix : matrices) weights.push_back(matrix.weights);
  }

  std::vector<Weights> weights;
  int copied;
};

// Owns the arrays that a Lora points to.
struct LoraUpdates {
  explicit LoraUpdates(const std::vector<std::vector<LoraUpdate>>& by_adapter) {
    for (const auto& own : by_adapter) {
      int first_rank = 0;
      for (LoraUpdate update : own) {
        update.first_rank = first_rank;
        first_rank += update.rank;
        inputs = std::max(inputs, update.first_input + update.inputs);
        outputs = std::max(outputs, update.first_output + update.outputs);
        updates.push_back(update);
      }
      ends.push_back(updates.size());
      ranks = std::max(ranks, first_rank);
    }
  }

  Lora lora() const { return {updates.data(), ends.data(), int(ends.size()) - 1, ranks}; }

  std::vector<LoraUpdate> updates;
  std::vector<int32_t> ends{0};
  int ranks = 0, inputs = 0, outputs = 0;
};

// Calls the kernels of one instruction set and format.
class Library {
 public:
  Library(const std::string& instruction_set, Format format) {
    for (const InstructionSet& set : supported()) {
      if (set.name != instruction_set) continue;
      kernels_ = set.kernels(format);
      return;
    }
    throw std::invalid_argument("this processor does not run the instruction set " +
                                instruction_set);
  }

  bool bfloat16_activations() const { return kernels_.bfloat16_activations; }

  bool can_compress() const { return kernels_.compress != nullptr; }

  bool has_integer_inputs(Code code) const { return kernels_.has_integer_inputs(code); }

  int64_t prepared_row_bytes(const Matrix& matrix) const {
    return kernels_.prepared_row_bytes(matrix.weights);
  }

  void compress(Address panels, int count, int k, Address target, Address offsets) const {
    if (!can_compress()) throw std::invalid_argument("these kernels read no compressed weights");
    kernels_.compress({at(panels), count, k, at<char>(target), at<int64_t>(offsets)});
  }

  void use_scratch(Address address, int max_rows) {
    scratch_ = at(address);
    max_rows_ = max_rows;
  }

  // Until it is given null, each call is also appended to `program`.
  void record_into(Program* program) { program_ = program; }

  size_t attention_scratch_bytes(int rows) const { return kernels_.attention_scratch_bytes(rows); }

  size_t experts_scratch_bytes(const ExpertMatrices& matrices, int rows) const {
    return kernels_.experts_scratch_bytes(matrices.experts(), rows);
  }

  size_t lora_scratch_bytes(const LoraUpdates& updates, int rows) const {
    return kernels_.lora_scratch_bytes(updates.lora(), rows);
  }

  void linear(const Matrix& matrix, Epilogue epilogue, const Rows& x, const Rows& out) const {
    const Weights& weights = matrix.weights;
    const int rows = x.count;
    void* output = epilogue == Epilogue::store ? out.expect<float>(rows, weights.n)
                                               : activations(out, rows, weights.n);
    void* prepared = prepared_row_bytes(matrix) > 0 ? scratch(rows) : nullptr;
    call(kernels_.linear, {&weights, activations(x, rows, matrix.inputs), x.stride, rows, output,
                           out.stride, epilogue, prepared});
  }

  void headwise_linear(const HeadMatrices& matrices, const Rows& x, const Rows& out) const {
    const Weights& first = matrices.weights.at(0);
    const int rows = x.count, heads = matrices.weights.size(), copied = matrices.copied;
    call(kernels_.headwise_linear,
         {&first, heads, copied, activations(x, rows, heads * (copied + first.k)), x.stride, rows,
          out.expect<float>(rows, heads * (copied + first.n)), out.stride});
  }

  void lora(const LoraUpdates& updates, const Rows& ids, const Rows& x, const Rows& out) const {
    const int rows = x.count, inputs = updates.inputs, outputs = updates.outputs;
    call(kernels_.lora,
         {updates.lora(), ids.expect<int32_t>(rows, 1), ids.stride,
          activations(x.columns(0, inputs), rows, inputs), x.stride, rows,
          out.columns(0, outputs).expect<float>(rows, outputs), out.stride, scratch(rows)});
  }

  void gated_multiply(Gate activation, const Rows& gate, const std::optional<Rows>& x,
                      const Rows& out) const {
    const int rows = out.count, width = out.width;
    const bool has_one_gate = gate.width == 1;
    call(kernels_.gated_multiply,
         {activation, gate.any(rows, has_one_gate ? 1 : width), x ? x->any(rows, width) : AnyRows{},
          out.any(rows, width), has_one_gate, rows, width});
  }

  void scaled_add(float scale, const Rows& x, const std::optional<Rows>& addend,
                  const Rows& out) const {
    const int rows = x.count, width = x.width;
    call(kernels_.scaled_add,
         {scale, x.any(rows, width), addend ? addend->any(rows, width) : AnyRows{},
          out.any(rows, width), rows, width});
  }

  void embedding(const Matrix& matrix, const Rows& ids, const Rows& out) const {
    const int rows = ids.count;
    call(kernels_.embedding, {&matrix.weights, ids.expect<int32_t>(rows, 1), ids.stride, rows,
                              matrix.inputs, out.expect<float>(rows, matrix.inputs), out.stride});
  }

  void rms_norm(Address weight, int width, int groups, float epsilon, const Rows& x,
                const std::optional<Rows>& addend, const Rows& out) const {
    const int rows = x.count;
    void* output =
        out.address == x.address ? out.expect<float>(rows, width) : activations(out, rows, width);
    call(kernels_.rms_norm,
         {at<float>(weight), width, groups, epsilon, x.expect<float>(rows, width), x.stride, rows,
          addend ? addend->expect<float>(rows, width) : nullptr, addend ? addend->stride : 0,
          output, out.stride});
  }

  void rotary_angles(Address frequencies, int count, float gain, const Rows& positions,
                     const Rows& out) const {
    const int rows = positions.count;
    call(kernels_.rotary_angles,
         {at<float>(frequencies), count, gain, positions.expect<int32_t>(rows, 1), positions.stride,
          rows, out.expect<float>(rows, 2 * count), out.stride});
  }

  void attention(const Heads& heads, const PagedCache& cache, const Rows& spans, const Rows& qkv,
                 const std::optional<Rows>& rotation, const Rows& out) const {
    const int rows = qkv.count, head_count = heads.queries + heads.kv_projections * heads.kv;
    const int rotary_size = rotation ? std::min(rotation->width, heads.size) : 0;
    const int value_size = heads.latent_size ? heads.latent_size : heads.size;
    call(kernels_.attention,
         {heads, cache, spans.spans(), spans.count,
          qkv.expect<float>(rows, head_count * heads.size), qkv.stride, rows,
          rotation ? rotation->expect<float>(rows, rotary_size) : nullptr,
          rotation ? rotation->stride : 0, rotary_size,
          activations(out, rows, heads.queries * value_size), out.stride, scratch(rows)});
  }

  void convolution(const Convolution& filter, const PagedCache& cache, const Rows& spans,
                   const Rows& x, const Rows& out) const {
    const int rows = x.count;
    call(kernels_.convolution,
         {filter, cache, spans.spans(), spans.count, x.expect<float>(rows, filter.channels),
          x.stride, rows, out.expect<float>(rows, filter.channels), out.stride, scratch(rows)});
  }

  void recurrence(const StateHeads& heads, const PagedCache& cache, const Rows& spans,
                  const Rows& qkv, const Rows& gates, const Rows& out) const {
    const int rows = qkv.count, values = heads.values * heads.value_size;
    call(kernels_.recurrence,
         {heads, cache, spans.spans(), spans.count,
          qkv.expect<float>(rows, 2 * heads.keys * heads.key_size + values), qkv.stride, rows,
          gates.expect<float>(rows, (heads.skip ? 1 : 2) * heads.values), gates.stride,
          out.expect<float>(rows, values), out.stride, scratch(rows)});
  }

  void top_k(const Routing& routing, const Rows& logits, const Rows& ids,
             const Rows& weights) const {
    const int rows = logits.count, count = logits.width, top_k = routing.top_k;
    if (count % routing.groups || top_k > count / routing.groups * routing.top_groups) {
      throw std::invalid_argument("the routing needs more experts than " + std::to_string(count));
    }
    call(kernels_.top_k, {routing, logits.expect<float>(rows, count), logits.stride, rows, count,
                          ids.expect<int32_t>(rows, top_k), ids.stride,
                          weights.expect<float>(rows, top_k), weights.stride});
  }

  void fused_experts(const ExpertMatrices& matrices, const Rows& x, const Rows& ids,
                     const Rows& weights, const Rows& out) const {
    const int rows = x.count, width = matrices.downs.at(0).n, top_k = matrices.top_k;
    call(kernels_.fused_experts,
         {matrices.experts(), activations(x, rows, width), x.stride, rows,
          ids.expect<int32_t>(rows, top_k), ids.stride, weights.expect<float>(rows, top_k),
          weights.stride, out.expect<float>(rows, width), out.stride, scratch(rows)});
  }

  void sample(const Rows& logits, const Rows& parameters, const Rows& masks,
              const Rows& tokens) const {
    const int rows = logits.count, fields = sizeof(SamplingParameters) / sizeof(float);
    call(kernels_.sample,
         {logits.expect<float>(rows, logits.width), logits.stride, rows, logits.width,
          parameters.expect<float>(rows, fields), parameters.stride, at<uint8_t>(masks.address),
          masks.stride, tokens.expect<int32_t>(rows, 1), tokens.stride});
  }

 private:
  void* activations(const Rows& tensor, int rows, int width) const {
    return tensor.expect<char>(rows, width, kernels_.bfloat16_activations ? 2 : 4);
  }

  void* scratch(int rows) const {
    if (rows <= max_rows_) return scratch_;
    throw std::invalid_argument("the kernels have scratch memory for " + std::to_string(max_rows_) +
                                " rows, not " + std::to_string(rows));
  }

  template <class Args>
  void call(void (*kernel)(const Args&), const Args& args) const {
    if (program_ != nullptr) program_->append(kernel, args);
    kernel(args);
  }

  Kernels kernels_;
  Program* program_ = nullptr;
  void* scratch_ = nullptr;
  int max_rows_ = 0;
};

}  // namespace plimsoll
