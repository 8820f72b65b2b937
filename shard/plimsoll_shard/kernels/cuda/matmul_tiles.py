"""How a matmul is run on each GPU: by which kernel, in which tiles, and with k in how many parts.

The figures for Hopper were measured on an H100, at the shapes of Llama-3-8B and Qwen3-30B-A3B. The
others are untuned, and fit in the least shared memory that such a card has.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from plimsoll_shard.kernels.cuda.tiles import Gpu
from plimsoll_shard.spec.workspace import FP8_BLOCK

# With so few rows for a matrix, reading the weights takes all the time. FP8 inputs gain nothing.
MOST_EXACT_ROWS = 16
# With fewer, our own FP8 kernel is as quick as torch's.
MIN_SCALED_MM_ROWS = 129
# For each SM: the most programs of a split matmul, and the most numbers in their partial sums.
SPLIT_PROGRAMS, PARTIAL_SUMS = 3, 2**15
# Each part of a split matmul goes through at least this many tiles along k.
_MIN_SPLIT_DEPTH = 2


class MatmulTile(NamedTuple):
    rows: int  # of activations. One row is a GEMV, without tensor cores.
    columns: int  # of the result
    depth: int  # along k
    warps: int
    stages: int
    programs_per_sm: int = 1  # k is split until there are so many

    def splits(self, gpu: Gpu, tiles: int, k: int) -> int:
        wanted = self.programs_per_sm * gpu.sm_count // tiles
        return max(1, min(wanted, k // (_MIN_SPLIT_DEPTH * self.depth)))


# By the most rows of a matrix that each is for. Warmup tries only powers of two, so each limit has
# to be at least twice the one before.
_Tiles = Mapping[float, MatmulTile]
_ANY = math.inf
# These two are by the bits of a weight and of an activation.
_HOPPER_DENSE: Mapping[tuple[int, int], _Tiles] = {
    (4, 16): {
        16: MatmulTile(16, 64, 256, 4, 3, 3),
        32: MatmulTile(32, 128, 256, 8, 3),
        64: MatmulTile(64, 128, 256, 8, 3),
        _ANY: MatmulTile(128, 256, 128, 8, 3),
    },
    (8, 16): {
        8: MatmulTile(8, 64, 256, 4, 3, 2),
        16: MatmulTile(16, 64, 256, 4, 3, 3),
        64: MatmulTile(64, 128, 128, 8, 3),
        128: MatmulTile(128, 128, 64, 8, 4),
        _ANY: MatmulTile(256, 128, 64, 8, 3),
    },
    (8, 8): {
        32: MatmulTile(32, 64, FP8_BLOCK, 4, 5, 2),
        64: MatmulTile(64, 64, FP8_BLOCK, 4, 6),
        _ANY: MatmulTile(128, 128, FP8_BLOCK, 8, 4),
    },
}
_HOPPER_EXPERTS: Mapping[tuple[int, int], _Tiles] = {
    (4, 16): {
        16: MatmulTile(16, 64, 256, 4, 3, 3),
        64: MatmulTile(32, 128, 128, 4, 3),
        128: MatmulTile(64, 128, 128, 4, 3),
        _ANY: MatmulTile(128, 256, 128, 8, 3),
    },
    (8, 16): {
        8: MatmulTile(8, 64, 256, 4, 3),
        16: MatmulTile(16, 64, 128, 4, 4),
        64: MatmulTile(32, 64, 128, 4, 3),
        _ANY: MatmulTile(64, 128, 128, 8, 3),
    },
    (8, 8): {
        32: MatmulTile(32, 64, FP8_BLOCK, 4, 3),
        128: MatmulTile(64, 64, FP8_BLOCK, 4, 3),
        _ANY: MatmulTile(64, 128, FP8_BLOCK, 4, 3),
    },
    (16, 16): {
        16: MatmulTile(16, 64, 128, 4, 3),
        64: MatmulTile(32, 64, 128, 4, 3),
        256: MatmulTile(64, 128, 64, 4, 4),
        _ANY: MatmulTile(128, 256, 64, 8, 3),
    },
}
_TENSOR_CORES: _Tiles = {
    16: MatmulTile(16, 64, 128, 4, 3, 3),
    _ANY: MatmulTile(64, 128, 64, 4, 3, 2),
}
_FP8_TENSOR_CORES: _Tiles = {_ANY: MatmulTile(64, 128, FP8_BLOCK, 4, 3, 2)}
_NO_TENSOR_CORES: _Tiles = {
    4: MatmulTile(1, 16, 128, 4, 1, 3),
    _ANY: MatmulTile(16, 32, 64, 4, 1, 3),
}


def choose_tile(
    gpu: Gpu, input_dtype: torch.dtype, weight_bits: int, rows: int, is_grouped: bool
) -> MatmulTile:
    has_fp8_inputs = input_dtype.itemsize == 1
    if not (has_fp8_inputs or gpu.uses_tensor_cores(input_dtype)):
        tiles = _NO_TENSOR_CORES
    elif gpu.is_hopper:
        by_bits = _HOPPER_EXPERTS if is_grouped else _HOPPER_DENSE
        tiles = by_bits[weight_bits, 8 if has_fp8_inputs else 16]
    else:
        tiles = _FP8_TENSOR_CORES if has_fp8_inputs else _TENSOR_CORES
    return next(tile for most_rows, tile in tiles.items() if rows <= most_rows)


def min_rows_to_dequantize(gpu: Gpu, dtype: torch.dtype) -> int:
    """From so many rows on, it is quicker to dequantize weights into a buffer for cuBLAS."""
    if not gpu.uses_tensor_cores(dtype):
        return 32
    return 385 if gpu.is_hopper else 256


def uses_scaled_mm(gpu: Gpu, dtype: torch.dtype) -> bool:
    """torch has scales for blocks only on Hopper, and bfloat16 is the usual type of its result."""
    return gpu.is_hopper and dtype == torch.bfloat16


def adjacent_columns(gpu: Gpu, reads_bytes: bool) -> int:
    """How many neighbouring 4-bit weights Triton gives to one thread of a matmul.

    Except on Hopper and the B200, it depends on whether the scales or zero points are bytes. Any
    other number gives the same result, but the weights then pass through shared memory again.
    """
    if gpu.capability[0] in (9, 10):
        return 2
    return 8 if reads_bytes else 4
