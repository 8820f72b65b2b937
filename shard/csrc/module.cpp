// The Python face of the kernels. Tensors cross as addresses, so nothing here depends on torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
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

Kernels select_kernels(const std::string& name, Format format) {
  for (const InstructionSet& set : supported()) {
    if (set.name == name) return set.kernels(format);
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

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Kernels>(module, "Kernels")
      .def_ro("bfloat16_activations", &Kernels::bfloat16_activations)
      .def(
          "linear",
          [](const Kernels& kernels, Address input, int64_t input_stride, int rows, int depth,
             Address panels, Address bias, int outputs, Address output, int64_t output_stride,
             Epilogue epilogue) {
            kernels.linear({at(input), input_stride, rows, depth, at(panels), at<float>(bias),
                            outputs, at(output), output_stride, epilogue});
          },
          unlocked)
      .def(
          "lookup",
          [](const Kernels& kernels, Address ids, int rows, Address panels, int depth, int outputs,
             Address output, int64_t output_stride) {
            kernels.lookup({at<int32_t>(ids), rows, at(panels), depth, outputs, at<float>(output),
                            output_stride});
          },
          unlocked)
      .def("rms_norm",
           [](const Kernels& kernels, Address input, int64_t input_stride, int rows, int width,
              Address weight, float epsilon, Address output, int64_t output_stride) {
             kernels.rms_norm({at<float>(input), input_stride, rows, width, at<float>(weight),
                               epsilon, at(output), output_stride});
           })
      .def(
          "attention",
          [](const Kernels& kernels, Address qkv, int64_t qkv_stride, Address rotation,
             Address spans, int span_count, Address block_tables, int64_t table_stride,
             Address cache, int64_t block_count, int query_heads, int kv_heads, int head_size,
             float scale, Address output, int64_t output_stride) {
            kernels.attention({at<float>(qkv), qkv_stride, at<float>(rotation), at<Span>(spans),
                               span_count, at<int32_t>(block_tables), table_stride, at(cache),
                               block_count, query_heads, kv_heads, head_size, scale, at(output),
                               output_stride});
          },
          unlocked)
      .def(
          "sample",
          [](const Kernels& kernels, Address logits, int64_t stride, int rows, int vocabulary,
             Address knobs, Address masks, int64_t mask_stride, Address tokens) {
            kernels.sample({at<float>(logits), stride, rows, vocabulary, at<Knobs>(knobs),
                            at<uint8_t>(masks), mask_stride, at<int32_t>(tokens)});
          },
          unlocked);
}
