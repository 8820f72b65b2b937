"""Each instruction set that this machine runs, in each format."""

import pytest
import torch

from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from tests.support.operands import MAX_ROWS


@pytest.fixture(autouse=True)
def _seeded_and_threaded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # as in a shard: torch's threads would spin on the kernels' cores
    _kernels.set_thread_count(3)
    yield
    _kernels.set_thread_count(1)


@pytest.fixture(params=_kernels.instruction_sets())
def instruction_set(request):
    return request.param


# These two add instructions to avx512 that a float32 model does not use.
_FORMATS = [
    (dtype, name)
    for name in _kernels.instruction_sets()
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
    if dtype != torch.float32 or name not in ("avx512_bf16", "avx512_vnni")
]


@pytest.fixture(params=_FORMATS, ids=lambda each: f"{each[1]}-{each[0]}")
def kernels(request):
    return CpuKernels(*request.param, MAX_ROWS)
