"""What a GPU can do, and the tile sizes of attention and the recurrent kernels on it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from plimsoll_shard.kernels.attention import Heads
from plimsoll_shard.kernels.recurrence import StateHeads

# The least size of the dimension that `tl.dot` sums over, and the rows of a tensor core's tile.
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

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Triton uses none before Ampere, nor for exact float32."""
        return self.capability >= (8, 0) and dtype.itemsize == 2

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


def state_tile(heads: StateHeads, is_chunked: bool) -> Tile:
    """The part of a recurrent state that a program holds: value channels by key channels."""
    rows, columns = pad_for_dot(heads.value_size), pad_for_dot(heads.key_size)
    if is_chunked:
        return Tile(min(rows, max(_MIN_DOT, 4096 // columns)), columns, 4, 2)
    # With more warps, Triton would spread each row over them, and sum it through shared memory.
    return Tile(min(rows, max(1, 2048 // columns)), columns, 1, 1)


def pad_for_dot(size: int) -> int:
    return max(_MIN_DOT, int(next_power_of_2(size)))
