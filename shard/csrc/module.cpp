// The kernels' Python bindings.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "kernels.h"
#include "library.h"
#include "program.h"
#include "repack.h"
#include "thread_pool.h"

namespace nb = nanobind;
using namespace plimsoll;

NB_MODULE(_kernels, module) {
  module.attr("PANEL") = kPanel;
  module.attr("GROUP_ALIGNMENT") = kGroupAlignment;
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("HEAD_ALIGNMENT") = kHeadAlignment;
  module.attr("CONVOLUTION_CHANNELS") = kConvolutionChannels;
  module.attr("RANK_BLOCK") = kRankBlock;
  module.attr("MAX_TAPS") = kMaxTaps;
  module.def("compressed_header_bytes", compressed_header_bytes);
  module.def("set_thread_count", set_thread_count);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : supported()) names.push_back(set.name);
    return names;
  });

  nb::enum_<Format>(module, "Format")
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("float32", Format::float32);
  nb::enum_<Epilogue>(module, "Epilogue")
      .value("store", Epilogue::store)
      .value("gated_silu", Epilogue::gated_silu)
      .value("gated_gelu_tanh", Epilogue::gated_gelu_tanh)
      .value("gated_clamped_swiglu", Epilogue::gated_clamped_swiglu)
      .value("silu", Epilogue::silu)
      .value("gelu_tanh", Epilogue::gelu_tanh)
      .value("relu2", Epilogue::relu2)
      .value("multiply_output", Epilogue::multiply_output);
  nb::enum_<Gate>(module, "Gate")
      .value("identity", Gate::identity)
      .value("sigmoid", Gate::sigmoid)
      .value("silu", Gate::silu)
      .value("gelu_tanh", Gate::gelu_tanh)
      .value("relu2", Gate::relu2);
  nb::enum_<Code>(module, "Code")
      .value("int4", Code::int4)
      .value("int8", Code::int8)
      .value("fp4", Code::fp4)
      .value("fp8", Code::fp8);
  nb::enum_<ScaleType>(module, "ScaleType")
      .value("float32", ScaleType::float32)
      .value("float16", ScaleType::float16)
      .value("bfloat16", ScaleType::bfloat16)
      .value("float8_e4m3fn", ScaleType::float8_e4m3fn)
      .value("float8_e8m0fnu", ScaleType::float8_e8m0fnu);
  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("model", CacheFormat::model)
      .value("float8_e4m3fn", CacheFormat::float8_e4m3fn)
      .value("float8_e5m2", CacheFormat::float8_e5m2);

  nb::class_<Rows>(module, "Rows")
      .def(nb::init<Address, int, int, int64_t, int>())
      .def("columns", &Rows::columns);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__",
           [](Matrix* self, int inputs, Address panels, Address bias, int n, Address offsets) {
             *self = {{at(panels), at<float>(bias), n, inputs, at<int64_t>(offsets), Code::none, {},
                       {}, {}, {}, {}, {}},
                      inputs};
           })
      .def("set_quantization",
           [](Matrix& self, int k, Code code, ScaleType scale_type, bool has_zero_points,
              Address row_scales, Address group_sizes, int group_count, Address permutation) {
             const Weights& dense = self.weights;
             self.weights = {dense.panels, dense.bias, dense.n, k, nullptr, code, scale_type,
                             has_zero_points, at<float>(row_scales), at<int32_t>(group_sizes),
                             group_count, at<int32_t>(permutation)};
           });
  nb::class_<ExpertMatrices>(module, "ExpertMatrices")
      .def(nb::init<const std::vector<Matrix>&, const std::vector<Matrix>&,
                    const std::vector<Matrix>&, int, Epilogue, int64_t>());
  nb::class_<Heads>(module, "Heads")
      .def("__init__", [](Heads* self, int queries, int kv, int size, float scale, int window,
                          float softcap, int kv_projections, int latent_size, float query_beta,
                          int query_period, Address sinks, Address query_norm, Address key_norm,
                          float epsilon, bool normalises_values, CacheFormat cache_format,
                          Address cache_scales) {
        *self = {queries, kv, size, scale, window, softcap, kv_projections, latent_size, query_beta,
                 query_period, at<float>(sinks), at<float>(query_norm), at<float>(key_norm),
                 epsilon, normalises_values, cache_format, at<float>(cache_scales)};
      });
  nb::class_<HeadMatrices>(module, "HeadMatrices").def(nb::init<const std::vector<Matrix>&, int>());
  nb::class_<LoraUpdate>(module, "LoraUpdate")
      .def("__init__", [](LoraUpdate* self, Address a, Address b, int first_input, int inputs,
                          int first_output, int outputs, int rank, float scale) {
        *self = {at(a), at(b), first_input, inputs, first_output, outputs, 0, rank, scale};
      });
  nb::class_<LoraUpdates>(module, "LoraUpdates")
      .def(nb::init<const std::vector<std::vector<LoraUpdate>>&>());
  nb::class_<Routing>(module, "Routing")
      .def("__init__", [](Routing* self, int top_k, bool normalises, bool is_sigmoid, int groups,
                          int top_groups, float scale, Address score_bias, Address expert_scales) {
        *self = {top_k, normalises, is_sigmoid, groups, top_groups, scale, at<float>(score_bias),
                 at<float>(expert_scales)};
      });
  nb::class_<Convolution>(module, "Convolution")
      .def("__init__", [](Convolution* self, Address weight, Address bias, int taps, int channels,
                          bool has_silu) {
        *self = {at<float>(weight), at<float>(bias), taps, channels, has_silu};
      });
  nb::class_<StateHeads>(module, "StateHeads")
      .def("__init__", [](StateHeads* self, int keys, int values, int key_size, int value_size,
                          int first_part, Address decay_rates, Address step_bias, Address skip,
                          float least_step, float largest_step) {
        *self = {keys, values, key_size, value_size, first_part, at<float>(decay_rates),
                 at<float>(step_bias), at<float>(skip), least_step, largest_step};
      });
  nb::class_<PagedCache>(module, "PagedCache")
      .def("__init__", [](PagedCache* self, Address pool, int64_t page_bytes, Address tables,
                          int64_t table_stride, int64_t slot_stride, Address places) {
        *self = {at<char>(pool), page_bytes,  at<int32_t>(tables),
                 table_stride,   slot_stride, at<Place>(places)};
      });

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def(
      "repack",
      [](Address source, Address row_offsets, Address column_offsets, Address target,
         Address row_targets, Address unit_targets, int rows, int units, int bits, int per_unit) {
        repack({at<uint8_t>(source), at<int32_t>(row_offsets), at<int32_t>(column_offsets),
                at<uint8_t>(target), at<int64_t>(row_targets), at<int64_t>(unit_targets), rows,
                units, bits, per_unit});
      },
      unlocked);

  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("__len__", &Program::size)
      .def(
          "replay",
          [](Program& self, size_t first, size_t end, int rows, Address spans, int span_count,
             Address token_ids, Address positions) {
            self.replay(first, end, {rows, at<Span>(spans), span_count, at<int32_t>(token_ids),
                                     at<int32_t>(positions)});
          },
          unlocked);

  const auto any = nb::arg();
  nb::class_<Library>(module, "Library")
      .def(nb::init<const std::string&, Format>())
      .def_prop_ro("bfloat16_activations", &Library::bfloat16_activations)
      .def_prop_ro("can_compress", &Library::can_compress)
      .def("has_integer_inputs", &Library::has_integer_inputs)
      .def("prepared_row_bytes", &Library::prepared_row_bytes)
      .def("compress", &Library::compress, unlocked)
      .def("use_scratch", &Library::use_scratch)
      .def("record_into", &Library::record_into, nb::arg().none())
      .def("attention_scratch_bytes", &Library::attention_scratch_bytes)
      .def("experts_scratch_bytes", &Library::experts_scratch_bytes)
      .def("lora_scratch_bytes", &Library::lora_scratch_bytes)
      .def("linear", &Library::linear, unlocked)
      .def("headwise_linear", &Library::headwise_linear, unlocked)
      .def("lora", &Library::lora, unlocked)
      .def("gated_multiply", &Library::gated_multiply, any, any, nb::arg().none(), any, unlocked)
      .def("scaled_add", &Library::scaled_add, any, any, nb::arg().none(), any, unlocked)
      .def("embedding", &Library::embedding, unlocked)
      .def("rms_norm", &Library::rms_norm, any, any, any, any, any, nb::arg().none(), any,
           unlocked)
      .def("rotary_angles", &Library::rotary_angles, unlocked)
      .def("attention", &Library::attention, any, any, any, any, nb::arg().none(), any, unlocked)
      .def("convolution", &Library::convolution, unlocked)
      .def("recurrence", &Library::recurrence, unlocked)
      .def("top_k", &Library::top_k, unlocked)
      .def("fused_experts", &Library::fused_experts, unlocked)
      .def("sample", &Library::sample, unlocked);
}
