"""The tile sizes that each kernel gets on each GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from plimsoll_shard.kernels.attention import Heads
from plimsoll_shard.kernels.recurrence import StateHeads

# The least size of the dimension that `tl.dot` sums over, and the rows of a tensor core's tile.
_MIN_DOT = 16
# FP8 weights times FP8 activations go through k this many at a time: one block of scales.
FP8_DEPTH = 128
_SPLIT_PROGRAMS_PER_SM, _PARTIAL_SUMS_PER_SM = 4, 2**14
# A part of a split matmul goes through at least this many tiles along k.
_MIN_SPLIT_DEPTH = 2


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


class MatmulTile(NamedTuple):
    rows: int  # of activations
    columns: int  # of the result
    depth: int  # along k
    warps: int
    stages: int
    scale_step: int = 32


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    sm_count: int
    shared_memory: int  # the most that one thread block may ask for, in bytes

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    def adjacent_columns(self, reads_bytes: bool) -> int:
        """How many neighbouring 4-bit weights Triton gives to one thread of a matmul.

        Except on Hopper and B200, it depends on whether the scales or zero points are bytes. With
        any other number the result is the same, but the weights pass through shared memory again.
        """
        return 2 if self.capability[0] in (9, 10) else 8 if reads_bytes else 4

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Triton uses none before Ampere, nor for exact float32."""
        return self.capability >= (8, 0) and dtype.itemsize == 2

    def multiplies_fp8(self, dtype: torch.dtype) -> bool:
        return self.has_fp8 and self.uses_tensor_cores(dtype)

    def attention_tile(self, heads: Heads, dtype: torch.dtype, is_decode: bool) -> Tile:
        """Rows are query heads of consecutive tokens, and columns are keys."""
        size, is_large = pad_for_dot(heads.value_size), self.shared_memory >= 160 * 1024
        uses_tensor_cores = self.uses_tensor_cores(dtype)
        if uses_tensor_cores:
            rows = 32 if size > 256 else 64
            columns = 64 if size <= 128 else 32 if is_large or size <= 256 else _MIN_DOT
            # Reading the block table takes up stages, so five buffer only two tiles of keys.
            stages = 2 if not is_large else 5 if size <= 128 and not is_decode else 3
        else:
            rows = 32 if size <= 128 else _MIN_DOT if size <= 256 else 8
            columns, stages = 32 if size <= 128 else _MIN_DOT, 1
        if is_decode:
            rows = min(rows, pad_for_dot(heads.queries // heads.kv))
        most_for_4_warps = 8192 if uses_tensor_cores else 2048
        return Tile(
            rows, columns, 4 if size <= 256 and rows * size <= most_for_4_warps else 8, stages
        )

    def matmul_tile(
        self, rows_per_matrix: int, dtype: torch.dtype, bits: int, has_fp8_inputs: bool
    ) -> MatmulTile:
        """`bits` is the size of a weight. A tile of one row is a GEMV."""
        if not self.uses_tensor_cores(dtype):
            return (
                MatmulTile(1, 16, 128, 4, 1)
                if rows_per_matrix <= 4
                else MatmulTile(16, 32, 64, 4, 1)
            )
        rows = min(64, pad_for_dot(rows_per_matrix))
        if has_fp8_inputs:
            return MatmulTile(rows, 64, FP8_DEPTH, 4, 4)
        return MatmulTile(rows, 64, 128 if bits < 16 else 64, 4, 4 if rows < 64 else 3)

    def matmul_splits(self, tile: MatmulTile, tiles: int, k: int) -> int:
        """Into how many parts to cut k, so that a matmul with few tiles still fills the GPU."""
        programs = min(self.most_split_tiles, self.most_partial_sums // (tile.rows * tile.columns))
        return max(1, min(programs // tiles, k // (_MIN_SPLIT_DEPTH * tile.depth)))

    @property
    def most_split_tiles(self) -> int:
        return _SPLIT_PROGRAMS_PER_SM * self.sm_count

    @property
    def most_partial_sums(self) -> int:
        return _PARTIAL_SUMS_PER_SM * self.sm_count

    def min_rows_to_dequantize(self, dtype: torch.dtype) -> int:
        """From so many rows on, it is quicker to dequantize weights into a buffer for cuBLAS."""
        return 256 if self.uses_tensor_cores(dtype) else 32


def state_tile(heads: StateHeads, is_chunked: bool) -> Tile:
    """The part of a recurrent state that a program holds: value channels by key channels."""
    rows, columns = pad_for_dot(heads.value_size), pad_for_dot(heads.key_size)
    if is_chunked:
        return Tile(min(rows, max(_MIN_DOT, 4096 // columns)), columns, 4, 2)
    # With more warps, Triton would spread each row over them, and sum it through shared memory.
    return Tile(min(rows, max(1, 2048 // columns)), columns, 1, 1)


def pad_for_dot(size: int) -> int:
    return max(_MIN_DOT, int(next_power_of_2(size)))
