"""What is checked and measured on the card itself, with no server."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from plimsoll_launcher.gpu_check.kernels import Comparison
from plimsoll_launcher.gpu_check.random_codes import Quantized
from plimsoll_launcher.gpu_check.stage import Setup
from plimsoll_proto.host import MemoryLimit
from plimsoll_shard.config import Demand, GpuConfig, ShardConfig
from plimsoll_shard.devices.gpu.device import GpuDevice
from plimsoll_shard.kernels.attention import Heads
from plimsoll_shard.models.reading import read_spec

_SWAPPED_PAGES = 48
_TIMED_CALLS = 10


class Limits(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


def check_attention(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    rows, size = scale.step_tokens, scale.head_size
    heads = Heads(scale.query_heads, scale.kv_heads, size, size**-0.5)
    steps = [(rows, 0, 0), (rows - 5, 2, 3), (1, 1, 1), (1, 0, 0), (7, 0, 0), (3, rows // 2, 1)]
    compare.rotary_angles(size)
    compare.attention(heads, steps)
    compare.attention(Heads(7, 1, size, 0.1, window=rows // 3, softcap=5), steps, has_norms=True)
    compare.attention(Heads(4, 2, 2 * size, 0.05, window=rows // 2), steps, is_rotated=False)
    # With no rotation, both sides round the same numbers to 8 bits.
    for cache_dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        compare.attention(heads, steps, is_rotated=False, cache_dtype=cache_dtype)


def check_dense(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    rows, width, inner = scale.step_tokens, scale.hidden_size, scale.intermediate_size
    compare.embedding(scale.vocab_size // 8, width)
    compare.norms(rows, width)
    compare.mlp([1, 3, rows], width, inner)
    compare.mlp([3], width, inner // 8, activation="gelu_tanh")


def check_sampling(setup: Setup) -> None:
    _comparison(setup).sampling(min(setup.scale.step_tokens, 64), setup.scale.vocab_size)


def check_quantized(setup: Setup) -> None:
    compare, rows, width = _comparison(setup), setup.scale.step_tokens, setup.scale.hidden_size
    for formats in (
        [Quantized("gptq", 128, is_reordered=True)],
        [Quantized("nvfp4", 16)],
        [Quantized("int8", width), Quantized("fp8", 128), Quantized("mxfp4", 32)],
    ):
        compare.mlp([1, 7, min(rows, 31), rows], width, 3 * width // 2, formats)


def check_experts(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    rows, width, inner = scale.step_tokens, scale.hidden_size, scale.intermediate_size
    compare.routing(rows, 8, 2, normalises=True)
    compare.routing(rows, 128, 8, normalises=False)
    for quantized in None, Quantized("gptq", 128), Quantized("mxfp4", 32):
        compare.experts([1, min(rows, 24), rows], width, inner // 8, 8, 2, [quantized])


def check_swapping(setup: Setup) -> None:
    """Pages go out, are overwritten at once, and come back to other places."""
    device, count = _open(setup), _SWAPPED_PAGES
    (layout,) = read_spec(setup.scratch).page_layouts(1, setup.dtype)
    transfer, size = device.create_transfer(), count * layout.page_bytes
    pool, swap = device.allocate(size).view(count, -1), device.allocate_swap(size).view(count, -1)
    before = pool.random_().clone()
    transfer.swap_out(pool, swap, [(page, page) for page in range(count)])
    pool.zero_()
    transfer.swap_in(pool, swap, [(count - 1 - page, page) for page in range(count)])
    assert pool.flip(0).equal(before), "pages came back changed"


def measure_limits(setup: Setup) -> Limits:
    place, size = _open(setup).place, setup.scale.matmul_size
    source, target = torch.randn(2, setup.scale.copied_bytes // 4, device=place)
    a, b, out = torch.randn(3, size, size, device=place).to(getattr(torch, setup.dtype))
    copying = 2 * source.nbytes / _seconds(lambda: target.copy_(source))
    reading = source.nbytes / _seconds(source.sum)
    return Limits(max(copying, reading), 2 * size**3 / _seconds(lambda: torch.mm(a, b.T, out=out)))


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(_TIMED_CALLS):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / _TIMED_CALLS)
    return min(times)


def _comparison(setup: Setup) -> Comparison:
    return Comparison(_open(setup).create_kernels())


@cache
def _open(setup: Setup) -> GpuDevice:
    scale = setup.scale
    config = ShardConfig(
        rank=0,
        shard_count=1,
        socket=Path(),
        rendezvous="",
        folder=setup.scratch,
        spec=read_spec(setup.scratch),
        dtype=setup.dtype,
        kernels="auto",
        threads=torch.get_num_threads(),
        demand=Demand(scale.step_tokens, 1, scale.context, scale.context),
        host_limit=MemoryLimit(0, "nothing"),
    )
    return GpuDevice(config, GpuConfig(index=0))
