// What the kernels offer, whatever the instruction set. Plain data only: see kernels.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plimsoll {

// A weight matrix is stored as panels of kPanel outputs: [panel][depth / pack][kPanel][pack].
// `pack` is 2 for bfloat16, whose dot-product instruction takes inputs in pairs, and otherwise 1.
constexpr int kPanel = 64;

// A quantized panel is a series of groups, each padded to a depth that is a multiple of kRun. A
// group is kPanel float32 scales, kPanel zeros twice as wide as a code, and then 32-bit words
// [depth / codes in a word][kPanel]. Codes alternate between a word's low half and its high half.
constexpr int kRun = 8;

// A KV block holds one head of kBlockTokens tokens, laid out as the right-hand side of each
// attention product: keys [head / pack][token][pack], then values [token / pack][head][pack].
// The head size is padded to a multiple of kHeadAlignment.
constexpr int kBlockTokens = 32;
constexpr int kHeadAlignment = 16;

enum class Format { bfloat16, float16, float32 };

// What happens to a tile of products as it is stored.
enum class Epilogue {
  store,  // float32
  add,    // added to the float32 values already there
  gate,   // each panel is half gate, half up: stores silu(gate) * up, as activations
};

struct Weights {
  const void* panels;
  const float* bias;  // in panel order, or null
  int outputs;
  int depth;
  int bits;  // of a code, or 0 if the weights are not quantized
  const int32_t* group_depths;
  int group_count;
  const int32_t* order;  // the input at each depth, or -1 for padding; null if they are in order
};

struct LinearArgs {
  const Weights* weights;
  const void* input;  // activations; a row of odd length ends in one zero
  int64_t input_stride;
  int rows;
  void* output;
  int64_t output_stride;
  Epilogue epilogue;
  void* workspace;  // for the input's rows, if the weights have an order
};

struct LookupArgs {
  const Weights* weights;
  const int32_t* ids;  // an id outside [0, outputs) gives zeros
  int rows;
  float* output;
  int64_t output_stride;
};

// One layer's experts, which are all of one shape.
struct Mixture {
  const Weights* router;
  const Weights* gate_ups;
  const Weights* downs;
  int per_row;
  bool normalises;
};

struct ExpertsArgs {
  Mixture mixture;
  const void* input;  // activations
  int64_t input_stride;
  int rows;
  float* output;  // added to
  int64_t output_stride;
  bool is_crowded;  // takes the router's logits to be zero
  void* workspace;
};

struct NormArgs {
  const float* input;
  int64_t input_stride;
  int rows;
  int width;
  const float* weight;
  float epsilon;
  void* output;  // activations
  int64_t output_stride;
};

// A run of consecutive tokens of one sequence. Spans follow each other in the step's rows.
struct Span {
  int32_t slot;
  int32_t start;
  int32_t length;
};

// Where a step's rows belong.
struct Batch {
  const Span* spans;
  int span_count;
  const int32_t* block_tables;  // a row for each slot
  int64_t table_stride;
  const float* rotation;  // each row: half a head of cosines, then as many sines
};

struct Heads {
  int queries, kv, size;
  float scale;
  int window;     // how many tokens a token sees, itself included; 0 is all
  float softcap;  // 0 is off
  // RMS norms over each head, before the rotation, or null.
  const float* query_norm;
  const float* key_norm;
  float epsilon;
};

struct AttentionArgs {
  Heads heads;
  Batch batch;
  const float* qkv;  // each row: query heads, key heads, value heads
  int64_t qkv_stride;
  int rows;
  void* cache;  // [kv head][block]
  int64_t block_count;
  void* output;  // activations
  int64_t output_stride;
  void* workspace;
};

// A temperature of 0 is greedy. The filters are off at top_k 0, top_p 1, typical_p 1 and min_p 0.
struct Knobs {
  float temperature, top_k, top_p, typical_p, min_p;
  float uniform;  // the random number that picks the token, in [0, 1)
  float mask;     // which row of the masks applies, or -1
};

struct SampleArgs {
  float* logits;  // a sampled row is left scaled, with -inf for the tokens filtered out
  int64_t stride;
  int rows;
  int vocabulary;
  const Knobs* knobs;
  const uint8_t* masks;  // a bit for each token, the lowest first, set where it is allowed
  int64_t mask_stride;
  int32_t* tokens;  // -1 where the logits are not finite
};

struct Kernels {
  bool bfloat16_activations;  // otherwise they are float32
  void (*linear)(const LinearArgs&);
  void (*lookup)(const LookupArgs&);
  void (*rms_norm)(const NormArgs&);
  void (*attention)(const AttentionArgs&);
  void (*experts)(const ExpertsArgs&);
  void (*sample)(const SampleArgs&);
  // The bytes that are enough for any step of up to `rows`.
  size_t (*attention_workspace)(int rows);
  size_t (*experts_workspace)(const Mixture&, int rows);
};

Kernels kernels_portable(Format);
Kernels kernels_avx2(Format);
Kernels kernels_avx512(Format);
Kernels kernels_avx512_bf16(Format);

}  // namespace plimsoll
