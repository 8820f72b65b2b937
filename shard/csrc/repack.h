// Copies codes from any packing to any other. It is how quantized weights get into their panels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "thread_pool.h"

namespace plimsoll {

// A unit is `per_unit` consecutive columns of one row, which are stored together, the first lowest.
struct RepackArgs {
  // Code [r, c] starts at bit row_offsets[r] + column_offsets[c], as in `PackedCodes`.
  const uint8_t* source;
  const int32_t *row_offsets, *column_offsets;
  // Unit [r, u] goes to byte row_targets[r] + unit_targets[u].
  uint8_t* target;
  const int64_t *row_targets, *unit_targets;
  int rows, units, bits, per_unit;
};

template <int Bits, int PerUnit>
void repack_units(const RepackArgs& args) {
  // A tile's lines stay in the L1 cache, whether the source is stored by rows or by columns.
  constexpr int kRows = 64, kUnits = 256, kRowsAtOnce = 8;
  const int row_tiles = (args.rows + kRows - 1) / kRows;
  const int unit_tiles = (args.units + kUnits - 1) / kUnits;
  parallel_for(row_tiles * unit_tiles, [&args, unit_tiles](int task) {
    const RepackArgs at = args;  // the stores could otherwise alias its fields
    const int first_row = task / unit_tiles * kRows, first_unit = task % unit_tiles * kUnits;
    const int end_row = std::min(at.rows, first_row + kRows);
    for (int rows = first_row; rows < end_row; rows += kRowsAtOnce) {
      for (int unit = first_unit; unit < std::min(at.units, first_unit + kUnits); ++unit) {
        uint32_t columns[PerUnit];
        std::memcpy(columns, at.column_offsets + unit * PerUnit, sizeof columns);
        uint8_t* const target = at.target + at.unit_targets[unit];
        for (int row = rows; row < std::min(end_row, rows + kRowsAtOnce); ++row) {
          uint32_t word = 0;
#pragma GCC unroll 8
          for (int i = 0; i < PerUnit; ++i) {
            const uint32_t bit = at.row_offsets[row] + columns[i];
            uint32_t code = 0;
            std::memcpy(&code, at.source + bit / 8, (Bits + 7) / 8);
            word |= (Bits == 4 ? code >> bit % 8 & 15 : code) << i * Bits;
          }
          std::memcpy(target + at.row_targets[row], &word, Bits * PerUnit / 8);
        }
      }
    }
  });
}

inline void repack(const RepackArgs& args) {
  const auto is = [&](int bits, int count) { return args.bits == bits && args.per_unit == count; };
  if (is(4, 8)) return repack_units<4, 8>(args);
  if (is(8, 4)) return repack_units<8, 4>(args);
  if (is(8, 2)) return repack_units<8, 2>(args);
  if (is(8, 1)) return repack_units<8, 1>(args);
  if (is(16, 1)) return repack_units<16, 1>(args);
  if (is(32, 1)) return repack_units<32, 1>(args);
  throw std::invalid_argument("no layout has such units");
}

}  // namespace plimsoll
