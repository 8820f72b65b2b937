"""The rules that every table of matmul tiles has to keep."""

import pytest
import torch

from plimsoll_shard.kernels.cuda.matmul_tiles import PARTIAL_SUMS, SPLIT_PROGRAMS, choose_tile
from tests.cuda.gpus import GPUS

OPERANDS = [(torch.half, 4), (torch.half, 8), (torch.float8_e4m3fn, 8), (torch.float32, 4)]
KINDS = [(*each, is_grouped) for each in OPERANDS for is_grouped in (False, True)]


@pytest.fixture(params=[*KINDS, (torch.half, 16, True)], ids=str)
def tiles(request):
    """For each GPU, the tile for each number of rows from 1."""
    dtype, bits, is_grouped = request.param
    rows = range(1, 1025)
    return [[choose_tile(gpu, dtype, bits, x, is_grouped) for x in rows] for gpu in GPUS.values()]


def test_a_split_matmul_fits_in_its_buffers(tiles):
    for tile in set().union(*tiles):
        assert tile.programs_per_sm <= SPLIT_PROGRAMS
        assert tile.programs_per_sm * tile.rows * tile.columns <= PARTIAL_SUMS


@pytest.mark.parametrize("rows_per_token", [1 / 8, 22 / 256, 5 / 64, 1 / 3, 1])
def test_steps_that_are_powers_of_two_reach_every_tile(tiles, rows_per_token):
    for own in tiles:
        by_tokens = [own[int(tokens * rows_per_token)] for tokens in range(1024)]
        assert {by_tokens[2**power - 1] for power in range(11)} == set(by_tokens)
