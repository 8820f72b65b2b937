"""Times each tuned kernel beside the fastest way that torch has to do the same work.

Where torch has no kernel of its own, that is the operation's definition.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from plimsoll_launcher.gpu_check.batches import Span, batch_of, scattered_cache
from plimsoll_launcher.gpu_check.card import open_device
from plimsoll_launcher.gpu_check.random_adapters import random_updates
from plimsoll_launcher.gpu_check.random_codes import LAYOUTS, random_codes
from plimsoll_launcher.gpu_check.stage import Setup
from plimsoll_proto.errors import describe
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.kernels.attention import Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.convolution import CausalConvolution
from plimsoll_shard.kernels.elementwise import GatedMultiply, ScaledAdd
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.kernels.linear import Linear
from plimsoll_shard.kernels.lora import AdapterRows, Lora
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.kernels.recurrence import GatedDeltaRule, SelectiveScan, StateHeads
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.kernels.routing import TopK
from plimsoll_shard.kernels.sampling import Sample, SamplingParameters
from plimsoll_shard.spec.cache import BLOCK_TOKENS, convolution_parts, kv_cache, recurrent_parts
from plimsoll_shard.spec.layers.experts import Routing
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix

Work = Callable[[], object]

# By their names in `LAYOUTS`, with the size of a group.
_FORMATS = {"w8a8": 128, "int8": 2**31, "gptq": 128, "nvfp4": 16, "mxfp4": 32}
# Each takes an H100 a third of a millisecond, and a host needs more to launch the experts' kernels.
_FILLS = 4


class _Timer:
    def __init__(self, setup: Setup) -> None:
        torch.manual_seed(0)
        scale, self.kernels = setup.scale, open_device(setup).create_kernels()
        self.dtype, self.device = self.kernels.dtype, self.kernels.device
        self.definitions = Kernels(self.dtype, self.device, scale.step_tokens)
        # One stream, a batch of decodes, and a full step of prompts.
        self.row_counts = 1, max(2, scale.step_tokens // 32), scale.step_tokens
        # Puts back the inputs that an operation overwrites, if its time depends on them.
        self.restore: Work = lambda: None
        self._rounds = 3 * scale.speed_rounds - 2
        self._filler = torch.empty(scale.copied_bytes, dtype=torch.uint8, device=self.device)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device).to(dtype or self.dtype)

    def against(self, name: str, ours: Work, others: Mapping[str, Work]) -> Iterator[str]:
        seconds, times = self._seconds(ours), {}
        for other, work in others.items():
            try:
                times[other] = self._seconds(work)
            except (RuntimeError, ValueError) as error:  # such as FP8 on an older card
                yield f"{name}: {other} does not run here: {describe(error).splitlines()[0]}"
        line = f"{name}: {seconds * 1e6:,.1f} µs"
        if best := min(times, key=times.__getitem__, default=None):
            line += f", which is {times[best] / seconds:.2f} times the speed of {best}"
        yield line

    def against_definition(
        self, name: str, definition: Any, settings: Sequence[Any], *inputs: Any, **others: Work
    ) -> Iterator[str]:
        ours, plain = (x.build(definition, *settings) for x in (self.kernels, self.definitions))
        for batch in (each for each in inputs if isinstance(each, Batch)):
            self.kernels.plan_step(batch)
        others["its definition"] = partial(plain, *inputs)
        yield from self.against(name, partial(ours, *inputs), others)

    def _seconds(self, work: Work) -> float:
        work()  # it may have to be compiled
        stream, times = torch.cuda.current_stream(), list[float]()
        for _ in range(self._rounds):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self.restore()
            # This empties the card's cache, and keeps the card busy while the work is launched.
            for _ in range(_FILLS):
                self._filler.zero_()
            start.record(stream)
            work()
            end.record(stream)
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
        return median(times)


def time_attention(setup: Setup) -> Iterator[str]:
    """torch gets its keys in one piece, and does not have to rotate or store them."""
    timer, scale = _Timer(setup), setup.scale
    heads = Heads(scale.query_heads, scale.kv_heads, scale.head_size, scale.head_size**-0.5)
    attend, (_, decodes, rows) = timer.kernels.build(PagedAttention, heads), timer.row_counts
    parts = kv_cache(heads.kv, heads.size, timer.dtype.itemsize).parts
    for count, length, context in (
        (1, rows, rows),
        (1, rows, scale.long_context // 4),
        (1, 1, scale.context),
        (decodes, 1, scale.context // 4),
    ):
        spans = [(slot, context - length, length) for slot in range(count)]
        batch, cache = _step(timer, spans, parts, ceil_div(context, BLOCK_TOKENS))
        qkv = timer.random(batch.rows, (heads.queries + 2 * heads.kv) * heads.size)
        out = timer.random(batch.rows, heads.queries * heads.size)
        query = timer.random(count, heads.queries, length, heads.size)
        key, value = timer.random(2, count, heads.kv, context, heads.size)
        mask = causal_lower_right(length, context) if length > 1 else None
        sdpa = partial(F.scaled_dot_product_attention, query, key, value, mask, enable_gqa=True)
        timer.kernels.plan_step(batch)
        yield from timer.against(
            f"{count} x {length:,} tokens in a context of {context:,}",
            partial(attend, qkv, timer.random(batch.rows, heads.size).float(), batch, cache, out),
            {"scaled_dot_product_attention": sdpa},
        )


def time_matmuls(setup: Setup) -> Iterator[str]:
    """Unquantized ones are torch's own."""
    timer, outputs, inputs = _Timer(setup), setup.scale.intermediate_size, setup.scale.hidden_size
    weight, by_row = timer.random(outputs, inputs), F.ScalingType.RowWise
    for name in _FORMATS:
        linear = timer.kernels.build(Linear, _matrix(name, outputs, inputs))
        for rows in timer.row_counts:
            x, out = timer.random(rows, inputs), timer.random(rows, outputs)
            others: dict[str, Work] = {f"linear in {setup.dtype}": partial(F.linear, x, weight)}
            if name == "w8a8":
                a, b = (each.to(torch.float8_e4m3fn) for each in (x, weight))
                a_scales, b_scales = (each.new_ones(len(each), 1).float() for each in (x, weight))
                scales = a_scales, by_row, b_scales.view(1, -1), by_row
                others["scaled_mm"] = partial(F.scaled_mm, a, b.T, *scales)
            yield from timer.against(f"{name}, {rows:,} rows", partial(linear, x, out), others)


def time_experts(setup: Setup) -> Iterator[str]:
    """At the full scale they are Qwen3-30B-A3B's. torch does only the matmuls, on sorted rows."""
    timer, scale = _Timer(setup), setup.scale
    count, per_token = 4 * scale.query_heads, scale.query_heads // 4 or 1
    width, inner = scale.hidden_size // 2, max(16, 6 * scale.head_size // 32 * 32)
    gate_up, down = timer.random(count, 2 * inner, width), timer.random(count, width, inner)

    def grouped(x: Tensor, ends: Tensor) -> None:
        F.grouped_mm(F.grouped_mm(x, gate_up.mT, offs=ends)[:, :inner], down.mT, offs=ends)

    for name in None, "w8a8", "gptq":
        expert = Expert(
            *(_matrix(name, *shape) for shape in [(inner, width)] * 2 + [(width, inner)])
        )
        experts = timer.kernels.build(FusedExperts, [expert] * count, "silu", per_token)
        for rows in timer.row_counts:
            weights, ids = timer.random(rows, count).float().topk(per_token)
            x, out = timer.random(2, rows, width)
            ends = ids.flatten().bincount(minlength=count).cumsum(0).int()
            choices = timer.random(rows * per_token + 1, width)  # torch wants a row to spare
            yield from timer.against(
                f"{name or setup.dtype}, {rows:,} rows",
                partial(experts, x, ids.int(), weights, out),
                {f"grouped_mm in {setup.dtype}": partial(grouped, choices, ends)},
            )


def time_recurrent(setup: Setup) -> Iterator[str]:
    timer, size, count = _Timer(setup), setup.scale.head_size, setup.scale.query_heads
    _, decodes, rows = timer.row_counts
    decay, channels = [-torch.ones(count), torch.ones(count)], 2 * setup.scale.hidden_size
    for spans in [(slot, 1, 1) for slot in range(decodes)], [(0, 0, rows)]:
        step = f"{len(spans)} x {spans[0][2]:,} tokens"
        batch, cache = _step(timer, spans, convolution_parts(channels, 4), 2)
        x, out = timer.random(2, batch.rows, channels)
        settings: list[Any] = [torch.randn(4, channels), None, True]
        yield from timer.against_definition(
            f"convolution, {step}", CausalConvolution, settings, x, batch, cache, out
        )
        heads = StateHeads(count // 2, count, size, size, first_part=0)
        batch, cache = _step(timer, spans, recurrent_parts(count, size, size), 2)
        qkv, out = (timer.random(batch.rows, each * count * size) for each in (2, 1))
        for definition, vectors, gates in (GatedDeltaRule, [], 2), (SelectiveScan, decay[1:], 1):
            inputs = qkv, timer.random(batch.rows, gates * count), batch, cache, out
            yield from timer.against_definition(
                f"{definition.name}, {step}", definition, [heads, *decay, *vectors], *inputs
            )


def time_others(setup: Setup) -> Iterator[str]:
    timer, scale, width = _Timer(setup), setup.scale, setup.scale.hidden_size
    updates, norm = random_updates(width, [width], timer.dtype), (torch.ones(width), 1e-5)
    table = _matrix(None, scale.vocab_size // 8, width)
    for rows in timer.row_counts[1:]:
        (x, y, out), residual = timer.random(3, rows, width), timer.random(rows, width).float()
        ids = torch.arange(rows, device=timer.device).int()
        weights, logits = timer.random(rows, 8).float(), timer.random(rows, 128)
        angles = timer.random(rows, scale.head_size).float()
        rms_norm = partial(F.rms_norm, x, [width], x[0])
        cases: list[tuple[Any, Sequence[Any], Sequence[Any], dict[str, Work]]] = [
            (Embedding, [table], [ids % table.rows, residual], {}),
            (RmsNorm, norm, [x, out], {"rms_norm": rms_norm}),
            (AddRmsNorm, norm, [residual, x, out], {}),
            (GatedMultiply, ["silu"], [x, y, out], {}),
            (ScaledAdd, [0.5], [x, residual, residual], {}),
            (RotaryAngles, [torch.ones(scale.head_size // 2), 1], [ids, angles], {}),
            (TopK, [Routing(8, normalises=True)], [logits, weights.int(), weights], {}),
        ]
        for definition, settings, inputs, others in cases:
            name = f"{definition.name}, {rows:,} rows"
            yield from timer.against_definition(name, definition, settings, *inputs, **others)
        calls = []
        for kernels in timer.kernels, timer.definitions:
            selected = kernels.build(AdapterRows, len(updates))
            selected(ids % (len(updates) + 1))
            calls.append(partial(kernels.build(Lora, updates), x, selected, out))
        yield from timer.against(f"LoRA, {rows:,} rows", calls[0], {"its definition": calls[1]})

    rows = timer.row_counts[1]
    logits, chosen = timer.random(rows, scale.vocab_size).float(), ids[:rows]
    timer.restore = partial(logits.copy_, logits.clone())
    masks = torch.zeros(1, ceil_div(scale.vocab_size, 8), dtype=torch.uint8, device=timer.device)
    for name, own in ("greedy", {}), ("top-p", {"temperature": 1, "top_p": 0.9}):
        parameters = logits.new_tensor([SamplingParameters()._replace(**own)] * rows)
        others = {} if own else {"argmax": partial(logits.argmax, 1)}
        inputs = [logits, parameters, masks, chosen]
        yield from timer.against_definition(f"{name}, {rows} rows", Sample, [], *inputs, **others)


def _step(
    timer: _Timer, spans: Sequence[Span], parts: Sequence[int], blocks: int
) -> tuple[Batch, PagedCache]:
    cache = scattered_cache(parts, len(spans), blocks, timer.device)
    cache.pool.zero_()
    return batch_of(spans, timer.device), cache


def _matrix(layout: str | None, rows: int, columns: int) -> Matrix:
    if layout:
        return random_codes(rows, LAYOUTS[layout], torch.arange(columns) // _FORMATS[layout])
    weight = torch.randn(rows, columns) / math.sqrt(columns)
    return FloatMatrix(rows, columns, lambda start, stop: weight[start:stop])
