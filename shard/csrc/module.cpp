// The Python face of the kernels. Tensors cross as addresses, so nothing here depends on torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "program.h"
#include "thread_pool.h"

namespace nb = nanobind;
using namespace plimsoll;

namespace {

struct InstructionSet {
  std::string name;
  Kernels (*kernels)(Format);
};

// Those that this processor runs, fastest first.
std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back({"avx512_bf16", kernels_avx512_bf16});
  }
  if (avx512) sets.push_back({"avx512", kernels_avx512});
  if (avx2) sets.push_back({"avx2", kernels_avx2});
#endif
  sets.push_back({"portable", kernels_portable});
  return sets;
}

// The kernels of one back end. While it has a program, a layer's calls go there instead of running.
struct Caller : Kernels {
  Program* program = nullptr;

  template <class Args>
  void call(void (*kernel)(const Args&), const Args& args) const {
    program != nullptr ? program->append(kernel, args) : kernel(args);
  }
};

// What a Mixture points to.
struct Experts {
  Weights router;
  std::vector<Weights> gate_ups, downs;
  int per_row;
  bool normalises;

  Mixture mixture() const { return {&router, gate_ups.data(), downs.data(), per_row, normalises}; }
};

Caller select_kernels(const std::string& name, Format format) {
  for (const InstructionSet& set : supported()) {
    if (set.name == name) return {set.kernels(format)};
  }
  throw std::invalid_argument("this processor does not run the instruction set " + name);
}

using Address = uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace

NB_MODULE(_kernels, module) {
  module.attr("PANEL") = kPanel;
  module.attr("RUN") = kRun;
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("HEAD_ALIGNMENT") = kHeadAlignment;
  module.def("set_thread_count", set_thread_count);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : supported()) names.push_back(set.name);
    return names;
  });
  module.def("select", select_kernels);

  nb::enum_<Format>(module, "Format")
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("float32", Format::float32);
  nb::enum_<Epilogue>(module, "Epilogue")
      .value("store", Epilogue::store)
      .value("add", Epilogue::add)
      .value("gate", Epilogue::gate);

  nb::class_<Weights>(module, "Weights")
      .def("__init__", [](Weights* self, Address panels, Address bias, int outputs, int depth,
                          int bits, Address group_depths, int group_count, Address order) {
        *self = {at(panels), at<float>(bias),           outputs,     depth,
                 bits,       at<int32_t>(group_depths), group_count, at<int32_t>(order)};
      });
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<Weights, std::vector<Weights>, std::vector<Weights>, int, bool>());
  nb::class_<Heads>(module, "Heads")
      .def("__init__", [](Heads* self, int queries, int kv, int size, float scale, int window,
                          float softcap, Address query_norm, Address key_norm, float epsilon) {
        *self = {queries, kv, size, scale, window, softcap, at<float>(query_norm),
                 at<float>(key_norm), epsilon};
      });
  nb::class_<Batch>(module, "Batch")
      .def("__init__", [](Batch* self, Address spans, int span_count, Address block_tables,
                          int64_t table_stride, Address rotation) {
        *self = {at<Span>(spans), span_count, at<int32_t>(block_tables), table_stride,
                 at<float>(rotation)};
      });

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def(
          "run",
          [](Program& self, int rows, const Batch& batch, bool is_crowded) {
            self.run({rows, batch, is_crowded});
          },
          unlocked);

  nb::class_<Caller>(module, "Kernels")
      .def_ro("bfloat16_activations", &Caller::bfloat16_activations)
      .def(
          "record_into", [](Caller& self, Program* program) { self.program = program; },
          nb::arg().none())
      .def("attention_workspace",
           [](const Caller& self, int rows) { return self.attention_workspace(rows); })
      .def("experts_workspace",
           [](const Caller& self, const Experts& experts, int rows) {
             return self.experts_workspace(experts.mixture(), rows);
           })
      .def(
          "linear",
          [](const Caller& self, const Weights& weights, Address input, int64_t input_stride,
             int rows, Address output, int64_t output_stride, Epilogue epilogue,
             Address workspace) {
            self.call(self.linear, {&weights, at(input), input_stride, rows, at(output),
                                    output_stride, epilogue, at(workspace)});
          },
          unlocked)
      .def(
          "lookup",
          [](const Caller& self, const Weights& weights, Address ids, int rows, Address output,
             int64_t output_stride) {
            self.lookup({&weights, at<int32_t>(ids), rows, at<float>(output), output_stride});
          },
          unlocked)
      .def("rms_norm",
           [](const Caller& self, Address input, int64_t input_stride, int rows, int width,
              Address weight, float epsilon, Address output, int64_t output_stride) {
             self.call(self.rms_norm, {at<float>(input), input_stride, rows, width,
                                       at<float>(weight), epsilon, at(output), output_stride});
           })
      .def(
          "attention",
          [](const Caller& self, const Heads& heads, const Batch& batch, Address qkv,
             int64_t qkv_stride, int rows, Address cache, int64_t block_count, Address output,
             int64_t output_stride, Address workspace) {
            self.call(self.attention, {heads, batch, at<float>(qkv), qkv_stride, rows, at(cache),
                                       block_count, at(output), output_stride, at(workspace)});
          },
          unlocked)
      .def(
          "experts",
          [](const Caller& self, const Experts& experts, Address input, int64_t input_stride,
             int rows, Address output, int64_t output_stride, bool is_crowded, Address workspace) {
            self.call(self.experts, {experts.mixture(), at(input), input_stride, rows,
                                     at<float>(output), output_stride, is_crowded, at(workspace)});
          },
          unlocked)
      .def(
          "sample",
          [](const Caller& self, Address logits, int64_t stride, int rows, int vocabulary,
             Address knobs, Address masks, int64_t mask_stride, Address tokens) {
            self.sample({at<float>(logits), stride, rows, vocabulary, at<Knobs>(knobs),
                         at<uint8_t>(masks), mask_stride, at<int32_t>(tokens)});
          },
          unlocked);
}
