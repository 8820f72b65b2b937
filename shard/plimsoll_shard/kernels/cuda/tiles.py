"""The tile sizes that each kernel gets on each GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from plimsoll_shard.kernels.backend import Heads

# No side of a tile that goes through `tl.dot` may be shorter.
LEAST_SIDE = 16


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    processors: int
    shared_memory: int  # the most that one block of threads may ask for, in bytes

    def has_fast_dot(self, dtype: torch.dtype) -> bool:
        """Triton uses no tensor cores before Ampere, nor for exact float32."""
        return self.capability >= (8, 0) and dtype.itemsize == 2

    def attention_tile(self, heads: Heads, dtype: torch.dtype, is_decode: bool) -> Tile:
        """Rows are query heads of consecutive tokens, and columns are keys."""
        group, size = next_power_of_2(heads.queries // heads.kv), padded(heads.size)
        if not self.has_fast_dot(dtype):
            rows = max(group, LEAST_SIDE if is_decode or size > 128 else 32)
            return Tile(rows, LEAST_SIDE if size > 128 else 32, 4 if rows * size <= 2048 else 8, 1)
        is_roomy = self.shared_memory >= 160 * 1024
        rows = max(group, LEAST_SIDE if is_decode else 128 if is_roomy and size <= 128 else 64)
        columns = 64 if size <= 128 else 32
        # Reading the block table takes up a stage, so it takes five to have two tiles of keys.
        stages = 2 if not is_roomy else 5 if is_decode else 3
        return Tile(rows, columns, 8 if rows * size > 8192 else 4, stages)

    def product_tile(self, rows_per_matrix: int, dtype: torch.dtype) -> Tile:
        """Rows are of activations, and columns are outputs. A tile of one row needs no dot."""
        is_fast = self.has_fast_dot(dtype)
        if rows_per_matrix <= (1 if is_fast else 4):
            return Tile(1, 16, 4, 5 if is_fast else 1)
        if not is_fast:
            return Tile(LEAST_SIDE, 32, 4, 1)
        return Tile(LEAST_SIDE, 32, 4, 5) if rows_per_matrix <= LEAST_SIDE else Tile(64, 128, 8, 3)

    def rows_worth_expanding(self, dtype: torch.dtype) -> int:
        """From here on it is quicker to write quantized weights out in full, for cuBLAS."""
        return 256 if self.has_fast_dot(dtype) else 32


def padded(size: int) -> int:
    return max(LEAST_SIDE, int(next_power_of_2(size)))
