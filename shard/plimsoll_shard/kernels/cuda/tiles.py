"""The tile sizes that each kernel gets on each GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from plimsoll_shard.kernels.attention import Heads
from plimsoll_shard.kernels.recurrence import StateHeads
from plimsoll_shard.spec.workspace import FP8_BLOCK

# The least size of the dimension that `tl.dot` sums over, and the rows of a tensor core's tile.
_MIN_DOT = 16
# For each SM: the most programs that a split matmul has, and the numbers in their partial sums.
_SPLIT_PROGRAMS_PER_SM, _PARTIAL_SUMS_PER_SM = 3, 2**15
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
    programs_per_sm: int = 1  # with fewer tiles than this, k is split


# Measured on an H100, by the bits of a weight. The first with enough rows is used, or else the last.
_HOPPER_TILES = {
    4: (
        MatmulTile(16, 64, 256, 4, 3, 3),
        MatmulTile(32, 128, 256, 8, 3),
        MatmulTile(64, 128, 256, 8, 3),
        MatmulTile(128, 256, 128, 8, 3),
    ),
    8: (
        MatmulTile(8, 64, 256, 4, 3, 2),
        MatmulTile(16, 64, 256, 4, 3, 3),
        MatmulTile(64, 128, 128, 8, 3),
        MatmulTile(128, 256, 64, 8, 3),
    ),
    16: (
        MatmulTile(16, 64, 128, 4, 3),
        MatmulTile(32, 64, 128, 4, 3),
        MatmulTile(128, 128, 64, 8, 4),
    ),
}
_HOPPER_FP8_TILES = (
    MatmulTile(32, 64, FP8_BLOCK, 4, 5, 2),
    MatmulTile(64, 64, FP8_BLOCK, 4, 6),
    MatmulTile(128, 128, FP8_BLOCK, 8, 4),
)
# These fit in the least shared memory of any card with tensor cores. They have not been measured.
_TENSOR_CORE_TILES = MatmulTile(16, 64, 128, 4, 3, 3), MatmulTile(64, 128, 64, 4, 3, 2)
_FP8_TILES = (MatmulTile(64, 128, FP8_BLOCK, 4, 3, 2),)
_SCALAR_TILES = MatmulTile(1, 16, 128, 4, 1, 3), MatmulTile(16, 32, 64, 4, 1, 3)


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    sm_count: int
    shared_memory: int  # the most that one thread block may ask for, in bytes

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9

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

    def uses_scaled_mm(self, dtype: torch.dtype) -> bool:
        """torch has scales for blocks only on Hopper, and bfloat16 is the result that all have."""
        return self.is_hopper and dtype == torch.bfloat16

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
            return _SCALAR_TILES[rows_per_matrix > 4]
        tiles: Sequence[MatmulTile] = _FP8_TILES if has_fp8_inputs else _TENSOR_CORE_TILES
        if self.is_hopper:
            tiles = _HOPPER_FP8_TILES if has_fp8_inputs else _HOPPER_TILES[bits]
        return next((tile for tile in tiles if tile.rows >= rows_per_matrix), tiles[-1])

    def matmul_splits(self, tile: MatmulTile, tiles: int, k: int) -> int:
        """Into how many parts to cut k, so that a matmul with few tiles still fills the GPU."""
        programs = tile.programs_per_sm * self.sm_count
        return max(1, min(programs // tiles, k // (_MIN_SPLIT_DEPTH * tile.depth)))

    @property
    def most_split_tiles(self) -> int:
        return _SPLIT_PROGRAMS_PER_SM * self.sm_count

    @property
    def most_partial_sums(self) -> int:
        return _PARTIAL_SUMS_PER_SM * self.sm_count

    def min_rows_to_dequantize(self, dtype: torch.dtype) -> int:
        """From so many rows on, it is quicker to dequantize weights into a buffer for cuBLAS."""
        return (385 if self.is_hopper else 256) if self.uses_tensor_cores(dtype) else 32


def state_tile(heads: StateHeads, is_chunked: bool) -> Tile:
    """The part of a recurrent state that a program holds: value channels by key channels."""
    rows, columns = pad_for_dot(heads.value_size), pad_for_dot(heads.key_size)
    if is_chunked:
        return Tile(min(rows, max(_MIN_DOT, 4096 // columns)), columns, 4, 2)
    # With more warps, Triton would spread each row over them, and sum it through shared memory.
    return Tile(min(rows, max(1, 2048 // columns)), columns, 1, 1)


def pad_for_dot(size: int) -> int:
    return max(_MIN_DOT, int(next_power_of_2(size)))
