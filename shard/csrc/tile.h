// A tile of a matmul held in registers: the inner loop of both linear layers and attention.
//
// Each sum takes its terms in order of K whatever the tile's shape, so a row's result does not
// depend, by even one bit, on which other rows share its step.
#pragma once

#include "formats.h"
#include "kernels.h"

namespace plimsoll {
namespace {

constexpr int kMaxTileRows = 6;

// The vectors in each row of a tile: a power of two that fits both the registers and a panel.
constexpr int tile_vectors(int rows) {
  int vectors = kPanel / kLanes;
  while (vectors * rows > kAccumulators) vectors /= 2;
  return vectors;
}

template <class F, int Rows, int Vectors>
struct Tile {
  Floats sums[Rows][Vectors];

  INLINE void clear() {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Floats{};
    }
  }

  INLINE void read(const float* from, int stride) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(from + r * stride + v * kLanes);
    }
  }

  INLINE void write(float* to, int stride) const {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) store(to + r * stride + v * kLanes, sums[r][v]);
    }
  }

  // Accumulates one pack of inputs. column(v) is where vector v's operands lie.
  template <class Column>
  INLINE void add(const typename F::Activation* input, int64_t stride, const Column& column) {
    UNROLL for (int part = 0; part < F::kParts; ++part) {
      add_operands(input + part, stride,
                   [&](int v) INLINE_LAMBDA { return F::columns(column(v), part); });
    }
  }

  template <class OperandAt>
  INLINE void add_operands(const typename F::Activation* input, int64_t stride,
                           const OperandAt& operand) {
    if constexpr (Rows <= 2) {  // the side with fewer operands waits in registers
      typename F::Operand left[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) left[r] = F::broadcast(input + r * stride);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const typename F::Operand right = operand(v);
        UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = F::multiply_add(sums[r][v], left[r], right);
        }
      }
      return;
    }
    typename F::Operand right[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) right[v] = operand(v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const typename F::Operand left = F::broadcast(input + r * stride);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = F::multiply_add(sums[r][v], left, right[v]);
      }
    }
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<value>) for a value from 1 to Max that is only known at run time.
template <int Max, class Body>
INLINE void with_constant(int value, const Body& body) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, body);
  }
  body(Constant<Max>{});
}

// Splits rows into tiles of nearly equal height, and calls body(Constant<height>, first row).
template <class Body>
INLINE void for_each_tile(int rows, const Body& body) {
  for (int first = 0, left = ceil_div(rows, kMaxTileRows); left > 0; --left) {
    const int height = ceil_div(rows - first, left);
    with_constant<kMaxTileRows>(height, [&](auto constant) { body(constant, first); });
    first += height;
  }
}

// Walks through memory that will be needed next, so that loading it overlaps the arithmetic.
struct Prefetcher {
  const char* next;
  int stride;

  template <int Lines>
  INLINE void advance() {
    UNROLL for (int i = 0; i < Lines; ++i) __builtin_prefetch(next + 64 * i, 0, 3);
    next += stride;
  }
};

}  // namespace
}  // namespace plimsoll
