// The form in which each kind of weights takes its input: as it is, permuted, or rounded to 8 bits.
#pragma once

#include "integer_inputs.h"

namespace plimsoll {
namespace {

// A float32 model keeps float activations. So do 8-bit codes on AVX-512 without VNNI, where the
// byte multiply does no more in a cycle than the float one.
template <class F>
constexpr bool has_integer_inputs([[maybe_unused]] Code code) {
#if defined(__AVX2__)
  const bool has_kernel = code == Code::int4 || (code == Code::int8 && (kHasVnni || kLanes == 8));
  return has_kernel && sizeof(typename F::Stored) == 2;
#else
  return false;
#endif
}

template <class F>
bool is_prepared(const Weights& weights) {
  return has_integer_inputs<F>(weights.code) || weights.permutation != nullptr;
}

template <class F>
int64_t prepared_row_bytes(const Weights& weights) {
#if defined(__AVX2__)
  if (has_integer_inputs<F>(weights.code)) {
    return (weights.code == Code::int4 ? integer_row_bytes<4> : integer_row_bytes<8>)(weights);
  }
#endif
  return weights.permutation == nullptr ? 0 : weights.k * sizeof(typename F::Activation);
}

template <class F>
void prepare_row(const Weights& weights, const typename F::Activation* from,
                 typename F::Activation* to) {
#if defined(__AVX2__)
  if (has_integer_inputs<F>(weights.code)) {
    char* bytes = reinterpret_cast<char*>(to);
    if (weights.code == Code::int4) return quantize_row<4>(weights, from, bytes);
    return quantize_row<8>(weights, from, bytes);
  }
#endif
  if (weights.permutation == nullptr) {
    __builtin_memcpy(to, from, weights.k * sizeof(*to));
    return;
  }
  const int32_t* source = weights.permutation;
  for (int i = 0; i < weights.k; ++i) to[i] = source[i] < 0 ? 0 : from[source[i]];
}

}  // namespace
}  // namespace plimsoll
