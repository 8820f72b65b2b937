"""What is checked and measured on the card itself, with no server."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from plimsoll_shard.kernels.backend import Heads

from plimsoll_launcher.gpu_check.kernels import Codes, Comparison
from plimsoll_launcher.gpu_check.stage import Setup
from plimsoll_proto.host import MemoryLimit
from plimsoll_shard.config import Demand, GpuConfig, ShardConfig
from plimsoll_shard.devices.gpu.device import GpuDevice
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.memory.pool import BlockShape, Pool
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.cache import BLOCK_TOKENS

_SWAPPED_BLOCKS = 48
_TIMED_CALLS = 10


class Limits(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


def check_attention(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    rows, size = scale.step_tokens, scale.head_size
    heads = Heads(scale.query_heads, scale.kv_heads, size, size**-0.5)
    steps = [(rows, 0, 0), (rows - 5, 2, 3), (1, 1, 1), (1, 0, 0), (7, 0, 0), (3, rows // 2, 1)]
    compare.attention(heads, steps)
    compare.attention(Heads(7, 1, size, 0.1, window=rows // 3, softcap=5), steps, has_norms=True)


def check_dense(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    compare.vocabulary(scale.vocab_size // 8, scale.hidden_size)
    compare.feed_forward([1, 3, scale.step_tokens], scale.hidden_size, scale.intermediate_size)


def check_sampling(setup: Setup) -> None:
    _comparison(setup).sampling(min(setup.scale.step_tokens, 64), setup.scale.vocab_size)


def check_quantized(setup: Setup) -> None:
    compare, rows, width = _comparison(setup), setup.scale.step_tokens, setup.scale.hidden_size
    for codes in Codes(4, 128, is_reordered=True), Codes(8, width):
        compare.feed_forward([1, 7, min(rows, 31), rows], width, 3 * width // 2, codes)


def check_experts(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    rows, width, inner = scale.step_tokens, scale.hidden_size, scale.intermediate_size
    for codes in None, Codes(4, 128):
        compare.experts([1, min(rows, 24), rows], width, inner // 8, 8, 2, codes)


def check_swapping(setup: Setup) -> None:
    """Blocks go out, are overwritten at once, and come back to other places."""
    device, scale, count = _open(setup), setup.scale, _SWAPPED_BLOCKS
    elements = 2 * BLOCK_TOKENS * scale.head_size
    shape = BlockShape(scale.layers, scale.kv_heads, elements, getattr(torch, setup.dtype))
    transfer, memory = device.create_transfer(shape), device.allocate(count * shape.bytes)
    swap = device.allocate_swap(count * shape.bytes).view(count, -1)
    pool, before = Pool(shape, memory.random_()), Pool(shape, memory.clone())
    transfer.swap_out(pool, swap, [(block, block) for block in range(count)])
    memory.zero_()
    transfer.swap_in(pool, swap, [(count - 1 - block, block) for block in range(count)])
    pairs = zip(
        [pool.token_ids[None], *pool.layers], [before.token_ids[None], *before.layers], strict=True
    )
    is_whole = all(a.flip(1).view(torch.uint8).equal(b.view(torch.uint8)) for a, b in pairs)
    assert is_whole, "blocks came back changed"


def measure_limits(setup: Setup) -> Limits:
    place, side = _open(setup).place, setup.scale.product_side
    source, target = torch.randn(2, setup.scale.copied_bytes // 4, device=place)
    a, b, out = torch.randn(3, side, side, device=place).to(getattr(torch, setup.dtype))
    copying = 2 * source.nbytes / _seconds(lambda: target.copy_(source))
    reading = source.nbytes / _seconds(source.sum)
    return Limits(max(copying, reading), 2 * side**3 / _seconds(lambda: torch.mm(a, b.T, out=out)))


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
    device = _open(setup)
    return Comparison(device.create_backend(Group(device.place)))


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
        demand=Demand(scale.step_tokens, 1, scale.context, scale.context, swap_bytes=1),
        host_limit=MemoryLimit(0, "nothing"),
    )
    return GpuDevice(config, GpuConfig(index=0))
