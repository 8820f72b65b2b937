// The gated delta rule and Mamba-2's selective scan. kernels/recurrence.py gives the equations.
//
// Tokens are taken one at a time even in a prefill, so no result depends on how a prompt was
// chunked. The columns of a head's state do not interact, so it is kept as strips of columns, each
// [key size][strip width]. A strip stays in the L1 cache for a whole span, and a token takes one
// pass over it.
#pragma once

#include "state.h"
#include "tile.h"

namespace plimsoll {
namespace {

constexpr int kStripVectors = kAccumulators > 12 ? 4 : 2;

// What one token's gates come to, for one head.
struct TokenGates {
  float decay;
  float key_scale;  // makes a key's length 1, for the delta rule
  float update_scale, output_scale;
};

inline float inverse_length(const float* values, int count) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = load_some(values + i, count - i);
    squares += value * value;
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
}

// One value head of one span.
template <bool IsDelta>
class HeadScan {
 public:
  HeadScan(const RecurrenceArgs& args, const Span& span, int first_row, int head)
      : args_(args), heads_(args.heads), span_(span), first_row_(first_row), head_(head) {}

  void run() const {
    const int size = heads_.key_size, padded = round_up(heads_.value_size, kHeadAlignment);
    const StatePart state(args_.cache, span_, heads_.first_part + head_, size * padded);
    auto* gates = static_cast<TokenGates*>(thread_scratch(span_.length * sizeof(TokenGates)));
    for (int token = 0; token < span_.length; ++token) gates[token] = gates_of(token);
    for (int column = 0; column < padded; column += kStripVectors * kLanes) {
      with_constant<kStripVectors>((padded - column) / kLanes, [&](auto vectors) {
        scan_strip<decltype(vectors)::value>(gates, column, state.before + column * size,
                                             state.after + column * size);
      });
    }
  }

 private:
  const float* row(int token) const { return args_.qkv + (first_row_ + token) * args_.qkv_stride; }
  const float* query(int token) const {
    return row(token) + head_ / (heads_.values / heads_.keys) * heads_.key_size;
  }
  const float* key(int token) const { return query(token) + heads_.keys * heads_.key_size; }
  const float* value(int token) const {
    return row(token) + 2 * heads_.keys * heads_.key_size + head_ * heads_.value_size;
  }

  // Not inlined, so that every token gets the same rounding.
  __attribute__((noinline)) TokenGates gates_of(int token) const {
    const float* gates = args_.gates + (first_row_ + token) * args_.gate_stride + head_;
    const float raw = gates[0] + heads_.step_bias[head_];
    float step = raw > 20 ? raw : __builtin_log1pf(__builtin_expf(raw));
    if (!IsDelta) step = min(max(heads_.least_step, step), heads_.largest_step);
    // This exp gives 0 rather than a subnormal number, on which arithmetic is slow.
    const float decay = exp(splat(heads_.decay_rates[head_] * step))[0];
    if (!IsDelta) return {decay, 1, step, 1};
    prefetch(token + 1, 0);
    const int size = heads_.key_size;
    const float key_scale = inverse_length(key(token), size);
    const float beta = sigmoid(splat(gates[heads_.values]))[0];
    return {decay, key_scale, beta * key_scale,
            inverse_length(query(token), size) / __builtin_sqrtf(size)};
  }

  // A token's heads lie far from the next token's.
  INLINE void prefetch(int token, int column) const {
    if (token >= span_.length) return;
    for (int i = 0; i < heads_.key_size; i += 16) {
      __builtin_prefetch(query(token) + i);
      __builtin_prefetch(key(token) + i);
    }
    for (int i = 0; i < kStripVectors * kLanes; i += 16) {
      __builtin_prefetch(value(token) + column + i);
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void scan_strip(const TokenGates* gates, int column, const float* from,
                                            float* to) const {
    constexpr int kWidth = Vectors * kLanes;
    const int size = heads_.key_size, length = span_.length, left = heads_.value_size - column;
    const auto add = Float32::multiply_add;
    // key @ state, for the next token. A pass works it out for the token after its own.
    Floats recalled[Vectors] = {};
    if constexpr (IsDelta) {
      const float* k = key(0);
      for (int i = 0; i < size; ++i) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          recalled[v] = add(recalled[v], splat(k[i]), load(from + i * kWidth + v * kLanes));
        }
      }
    }
    // The next strip usually follows this one, whether it is this head's or the next's.
    const float* ahead = from + size * kWidth;
    for (int token = 0; token < length; ++token, from = ahead = to) {
      const TokenGates gate = gates[token];
      const float *q = query(token), *k = key(token), *next_k = key(min(token + 1, length - 1));
      prefetch(token + 2, column);
      Floats update[Vectors], sums[Vectors] = {};
      UNROLL for (int v = 0; v < Vectors; ++v) {
        update[v] = load_some(value(token) + column + v * kLanes, left - v * kLanes);
        if (IsDelta) update[v] = add(update[v], recalled[v], splat(-gate.decay * gate.key_scale));
        if (!IsDelta) sums[v] = update[v] * heads_.skip[head_];
        update[v] *= gate.update_scale;
        recalled[v] = Floats{};
      }
      const Floats decay = splat(gate.decay);
      for (int i = 0; i < size; ++i) {
        const Floats query_i = splat(q[i]), key_i = splat(k[i]), next_key_i = splat(next_k[i]);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          const int at = i * kWidth + v * kLanes;
          if (v * kLanes % 16 == 0) __builtin_prefetch(ahead + at, 0, 2);
          const Floats state = add(load(from + at) * decay, key_i, update[v]);
          store(to + at, state);
          sums[v] = add(sums[v], query_i, state);
          if (IsDelta) recalled[v] = add(recalled[v], next_key_i, state);
        }
      }
      float* output = args_.output + (first_row_ + token) * args_.output_stride +
                      head_ * heads_.value_size + column;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        store_some(output + v * kLanes, sums[v] * gate.output_scale, left - v * kLanes);
      }
    }
  }

  const RecurrenceArgs& args_;
  const StateHeads& heads_;
  const Span& span_;
  const int first_row_, head_;
};

inline void recurrence(const RecurrenceArgs& args) {
  for_each_state_part(args.spans, args.span_count, args.heads.values, args.scratch,
                      [&](const Span& span, int row, int head) {
                        if (args.heads.skip) return HeadScan<false>(args, span, row, head).run();
                        HeadScan<true>(args, span, row, head).run();
                      });
}

}  // namespace
}  // namespace plimsoll
