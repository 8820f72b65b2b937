"""What is checked and measured on the card itself, with no server."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from plimsoll_launcher.gpu_check.kernels import Comparison
from plimsoll_launcher.gpu_check.random_codes import Quantized
from plimsoll_launcher.gpu_check.stage import Setup
from plimsoll_proto.host import MemoryLimit
from plimsoll_shard.config import Demand, GpuConfig, ShardConfig
from plimsoll_shard.devices.capture import Replay
from plimsoll_shard.devices.gpu.device import GpuDevice
from plimsoll_shard.distributed.process_group import TorchTransport
from plimsoll_shard.kernels.attention import Heads
from plimsoll_shard.kernels.recurrence import StateHeads
from plimsoll_shard.models.probe_inputs import Steps
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.layers.experts import Routing
from plimsoll_shard.spec.layers.mlp import Activation

_SWAPPED_PAGES = 48
_TIMED_CALLS = 10


class Limits(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


def check_attention(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    rows, size = scale.step_tokens, scale.head_size
    heads = Heads(scale.query_heads, scale.kv_heads, size, size**-0.5)
    steps = _ragged_steps(rows)
    compare.rotary_angles(size)
    compare.attention(heads, steps)
    compare.attention(Heads(7, 1, size, 0.1, window=rows // 3, softcap=5), steps, has_norms=True)
    compare.attention(Heads(4, 2, 2 * size, 0.05, window=rows // 2), steps, rotated=0)
    scaled = Heads(8, 1, size // 2, 0.1, query_scaling=(0.3, rows // 4))
    compare.attention(scaled, steps, rotated=size // 4, has_sinks=True)
    # With no rotation, both sides round the same numbers to 8 bits.
    for cache_dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        compare.attention(heads, steps, rotated=0, cache_dtype=cache_dtype)


def check_wide_attention(setup: Setup) -> None:
    """At the full scale, the heads are those of Gemma 4 and DeepSeek V3."""
    compare, scale = _comparison(setup), setup.scale
    steps, size, count = _ragged_steps(scale.step_tokens), 4 * scale.head_size, scale.query_heads
    for projections in 0, 1:
        heads = Heads(count, 2, size, size**-0.5, kv_projections=projections)
        compare.attention(heads, steps, has_norms=True, normalises_values=True)
    rotated = scale.head_size // 2
    latent = Heads(4 * count, 1, rotated + size, size**-0.5, kv_projections=1, latent_size=size)
    compare.attention(latent, steps, rotated=rotated)
    compare.attention(latent, steps, rotated=0, cache_dtype=torch.float8_e4m3fn)
    for rows in 1, scale.step_tokens:
        compare.headwise_linear(rows, count, scale.head_size, size, copied=rotated)


def check_recurrent(setup: Setup) -> None:
    """At the full scale, the heads are those of Qwen3.5 and Mamba-2."""
    compare, scale = _comparison(setup), setup.scale
    steps, size, count = _ragged_steps(scale.step_tokens), scale.head_size, scale.query_heads
    compare.convolution(steps, 2 * scale.hidden_size, 4, has_bias=True, has_silu=True)
    compare.convolution(steps, scale.hidden_size // 2, 3, has_bias=False, has_silu=False)
    delta_net = StateHeads(count // 2, count, size, size, first_part=1)
    compare.recurrence(delta_net, steps, is_delta_rule=True)
    compare.recurrence(delta_net, steps[1:], is_delta_rule=True, repeats_keys=True)
    for state_size in size, 2 * size:
        mamba = StateHeads(1, count, state_size, size // 2, first_part=1)
        compare.recurrence(mamba, steps[1:], is_delta_rule=False, step_limits=(0.1, 2))
    compare.grouped_norm(scale.step_tokens, count, size)


def check_dense(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    rows, width, inner = scale.step_tokens, scale.hidden_size, scale.intermediate_size
    compare.embedding(scale.vocab_size // 8, width)
    compare.norms(rows, width)
    compare.mlp([1, 3, rows], width, inner)
    compare.mlp([3], width, inner // 8, activation="gelu_tanh")
    compare.mlp([3], width, inner // 8, activation="relu2", is_gated=False)
    compare.split_norm(rows, width)
    compare.scaled_add(rows, width)
    for activation in get_args(Activation):
        compare.gated_multiply(min(rows, 64), width, activation)


def check_lora(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    width, row_counts = scale.hidden_size, [1, min(scale.step_tokens, 24), scale.step_tokens]
    compare.lora(row_counts, width, [width, width // 4, width // 4])
    compare.lora(row_counts, scale.intermediate_size, [width])


def check_sampling(setup: Setup) -> None:
    _comparison(setup).sampling(min(setup.scale.step_tokens, 64), setup.scale.vocab_size)


def check_quantized(setup: Setup) -> None:
    compare, rows, width = _comparison(setup), setup.scale.step_tokens, setup.scale.hidden_size
    for formats in (
        [Quantized("gptq", 128, is_reordered=True)],
        [Quantized("nvfp4", 16)],
        [Quantized("w8a8", 128), Quantized("w8a8", 128), Quantized("w8a8", 2**31)],
        [Quantized("int8", width), Quantized("fp8", 128), Quantized("mxfp4", 32)],
    ):
        compare.mlp(
            sorted({min(rows, each) for each in (1, 11, 31, 60, 203, rows)}),
            width,
            3 * width // 2,
            formats,
        )


def check_experts(setup: Setup) -> None:
    compare, scale = _comparison(setup), setup.scale
    rows, width, inner = scale.step_tokens, scale.hidden_size, scale.intermediate_size
    compare.routing(rows, 8, Routing(2, normalises=True))
    compare.routing(rows, 128, Routing(8, normalises=False))
    compare.routing(min(rows, 64), 256, Routing(8, True, "sigmoid", 8, 4, 2.5), has_vectors=True)
    compare.routing(min(rows, 64), 512, Routing(22, True, "sigmoid"), has_vectors=True)
    for quantized in None, Quantized("gptq", 128), Quantized("w8a8", 128):
        compare.experts([1, min(rows, 24), rows], width, inner // 8, 8, 2, [quantized])
    shape = [1, rows], width, inner // 8, 4, 2
    compare.experts(*shape, [Quantized("mxfp4", 32)], "clamped_swiglu", has_bias=True)
    compare.experts(*shape, activation="relu2", is_gated=False)


def check_swapping(setup: Setup) -> None:
    """Pages go out, are overwritten at once, and come back to other places."""
    device, count = open_device(setup), _SWAPPED_PAGES
    (layout,) = read_spec(setup.scratch).page_layouts(1, setup.dtype)
    transfer, size = device.create_transfer(), count * layout.page_bytes
    pool, swap = device.allocate(size).view(count, -1), device.allocate_swap(size).view(count, -1)
    before = pool.random_().clone()
    transfer.swap_out(pool, swap, [(page, page) for page in range(count)])
    pool.zero_()
    transfer.swap_in(pool, swap, [(count - 1 - page, page) for page in range(count)])
    assert pool.flip(0).equal(before), "pages came back changed"


def check_collectives(setup: Setup) -> None:
    """One rank shows that NCCL starts, and that its calls can be captured. It sums nothing."""
    device, rendezvous = open_device(setup), f"file://{setup.scratch / 'rendezvous'}"
    transport = TorchTransport(replace(_config(setup), rendezvous=rendezvous), device.place)
    part, gathered = (torch.zeros(setup.scale.hidden_size, device=device.place) for _ in range(2))

    def step() -> torch.Tensor:
        doubled = 2 * part
        transport.all_reduce(doubled)
        transport.broadcast(doubled)
        transport.gather(doubled, [gathered])
        return gathered

    def check(run: Replay) -> None:
        for _ in range(2):
            part.normal_()
            assert run().equal(2 * part), "the collectives changed their input"

    check(step)
    check(device.start_graphs()(step))
    device.reclaim()  # NCCL cannot stop while a graph holds its calls
    torch.distributed.destroy_process_group()


def check_vision(setup: Setup) -> Iterator[str]:
    from plimsoll_launcher.gpu_check.vision import check_tower  # transformers takes seconds to load

    return check_tower(setup, open_device(setup))


def measure_limits(setup: Setup) -> Limits:
    place, size = open_device(setup).place, setup.scale.matmul_size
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


def _ragged_steps(rows: int) -> Steps:
    return [(rows, 0, 0), (rows - 5, 2, 3), (1, 1, 1), (1, 0, 0), (7, 0, 0), (3, rows // 2, 1)]


def _comparison(setup: Setup) -> Comparison:
    return Comparison(open_device(setup).create_kernels())


@cache
def open_device(setup: Setup) -> GpuDevice:
    return GpuDevice(_config(setup), GpuConfig(index=0))


def _config(setup: Setup) -> ShardConfig:
    scale = setup.scale
    return ShardConfig(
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
