"""The tile sizes that each kernel gets on each GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from plimsoll_shard.kernels.attention import Heads

# No dimension of a tile that goes through `tl.dot` may be smaller.
_MIN_DOT = 16


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    sm_count: int
    shared_memory: int  # the most that one thread block may ask for, in bytes

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Triton uses none before Ampere, nor for exact float32."""
        return self.capability >= (8, 0) and dtype.itemsize == 2

    def attention_tile(self, heads: Heads, dtype: torch.dtype, is_decode: bool) -> Tile:
        """Rows are query heads of consecutive tokens, and columns are keys."""
        group, size = next_power_of_2(heads.queries // heads.kv), padded_head_size(heads)
        if not self.uses_tensor_cores(dtype):
            rows = max(group, _MIN_DOT if is_decode or size > 128 else 32)
            return Tile(rows, _MIN_DOT if size > 128 else 32, 4 if rows * size <= 2048 else 8, 1)
        is_large = self.shared_memory >= 160 * 1024
        rows = max(group, _MIN_DOT if is_decode else 128 if is_large and size <= 128 else 64)
        columns = 64 if size <= 128 else 32
        # Reading the block table takes up pipeline stages, so five buffer only two tiles of keys.
        stages = 2 if not is_large else 5 if is_decode else 3
        return Tile(rows, columns, 8 if rows * size > 8192 else 4, stages)

    def matmul_tile(self, rows_per_matrix: int, dtype: torch.dtype) -> Tile:
        """Rows are of activations, and columns are outputs. A tile of one row is a GEMV."""
        is_fast = self.uses_tensor_cores(dtype)
        if rows_per_matrix <= (1 if is_fast else 4):
            return Tile(1, 16, 4, 5 if is_fast else 1)
        if not is_fast:
            return Tile(_MIN_DOT, 32, 4, 1)
        return Tile(_MIN_DOT, 32, 4, 5) if rows_per_matrix <= _MIN_DOT else Tile(64, 128, 8, 3)

    def min_rows_to_dequantize(self, dtype: torch.dtype) -> int:
        """From so many rows on, it is quicker to dequantize weights into a buffer for cuBLAS."""
        return 256 if self.uses_tensor_cores(dtype) else 32


def padded_head_size(heads: Heads) -> int:
    return max(_MIN_DOT, int(next_power_of_2(heads.size)))
