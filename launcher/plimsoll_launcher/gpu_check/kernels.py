"""Compares tuned operations with their torch definitions in float32, on random numbers."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from plimsoll_launcher.gpu_check.batches import batch_of, scattered_cache, spans_of
from plimsoll_launcher.gpu_check.random_adapters import random_updates
from plimsoll_launcher.gpu_check.random_codes import LAYOUTS, Quantized, random_codes
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.kernels.attention import Fp8Cache, HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.convolution import CausalConvolution
from plimsoll_shard.kernels.elementwise import GatedMultiply, ScaledAdd
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.kernels.linear import GatedLinear, HeadwiseLinear, Linear
from plimsoll_shard.kernels.lora import AdapterRows, Lora
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm, SplitRmsNorm
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.kernels.recurrence import GatedDeltaRule, Recurrence, SelectiveScan, StateHeads
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.kernels.routing import TopK
from plimsoll_shard.kernels.sampling import Sample, SamplingParameters
from plimsoll_shard.models.probe_inputs import NAN_BYTE, Steps
from plimsoll_shard.spec.cache import (
    BLOCK_TOKENS,
    convolution_parts,
    kv_cache,
    latent_cache,
    recurrent_parts,
)
from plimsoll_shard.spec.layers.experts import Routing
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.spec.workspace import FP8_BLOCK
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix

P = ParamSpec("P")
T = TypeVar("T", bound=Operation)
# Rounding to e4m3 moves a number by about this much, relative to its size.
_FP8_ROUNDING = 0.027


class Comparison:
    """Each method raises AssertionError if the results differ by more than rounding explains."""

    def __init__(self, kernels: Kernels, row_gap: int = 0) -> None:
        """With a `row_gap`, every row of every tensor follows so many elements of NaN."""
        torch.manual_seed(0)
        self._kernels, self._device, self._row_gap = kernels, kernels.device, row_gap
        self._reference = Kernels(torch.float32, kernels.device, kernels.max_rows)
        self._rounding = max(1e-5, torch.finfo(kernels.dtype).eps)
        self._gaps: list[Tensor] = []

    def embedding(self, vocab_size: int, width: int) -> None:
        ours, reference = self._build(Embedding, self._matrix(vocab_size, width))
        ids = torch.tensor([0, vocab_size - 1, -1, vocab_size, 1]).int().to(self._device)
        actual, expected = self._outputs(len(ids), width, torch.float32)
        ours(ids, actual)
        reference(ids, expected)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
        x = self._random(len(ids), width)
        actual, expected = self._outputs(len(ids), vocab_size, torch.float32)
        ours.logits(x, actual)
        reference.logits(x.float(), expected)
        self._check(actual, expected)

    def norms(self, rows: int, width: int) -> None:
        weight = 1 + torch.randn(width) / 4
        ours, reference = self._build(RmsNorm, weight, 1e-2)
        residual, x = self._random(rows, width, torch.float32), self._random(rows, width)
        actual, expected = self._outputs(rows, width)
        ours(residual, actual)
        reference(residual, expected)
        self._check(actual, expected)
        reference(x, expected)
        ours(x, x)
        self._check(x, expected)

        ours_fused, reference_fused = self._build(AddRmsNorm, weight, 1e-2)
        expected_residual = residual.clone()
        ours_fused(residual, x, actual)
        reference_fused(expected_residual, x, expected)
        torch.testing.assert_close(residual, expected_residual, atol=0, rtol=0)
        self._check(actual, expected)

    def grouped_norm(self, rows: int, groups: int, size: int) -> None:
        width = groups * size
        ours, reference = self._build(RmsNorm, 1 + torch.randn(width) / 4, 1e-2, groups)
        x, (_, expected) = self._random(rows, width), self._outputs(rows, width)
        reference(x, expected)
        ours(x, x)
        self._check(x, expected)

    def split_norm(self, rows: int, width: int) -> None:
        ours, reference = self._build(SplitRmsNorm, 1 + torch.randn(width) / 4, 1e-2, 3 * width)
        x, mean_squares = self._random(rows, width), self._outputs(rows, 1, torch.float32)
        outs = self._outputs(rows, width)
        for norm, column, out in zip((ours, reference), mean_squares, outs, strict=True):
            norm.mean_square(x, column)
            norm(x, column, out)
        torch.testing.assert_close(*mean_squares, atol=0, rtol=1e-5)
        self._check(*outs)

    def gated_multiply(self, rows: int, width: int, activation: Activation) -> None:
        ours, reference = self._build(GatedMultiply, activation)
        for gate_width, dtype in (width, None), (1, None), (width, torch.float32):
            # Large enough to be clamped. A row's only gate must not make the whole row zero.
            gate, x = self._random(rows, gate_width).mul_(4), self._random(rows, width, dtype)
            if gate_width == 1:
                gate.abs_().add_(1)
            actual, expected = self._outputs(rows, width)
            reference(gate, x.mul_(4).float(), expected)
            ours(gate, x, actual if dtype else x)
            self._check(actual if dtype else x, expected)
        if activation != "clamped_swiglu":
            reference(gate, None, expected)
            ours(gate, None, actual)
            self._check(actual, expected)

    def scaled_add(self, rows: int, width: int) -> None:
        ours, reference = self._build(ScaledAdd, 0.3)
        x, residual = self._random(rows, width), self._random(rows, width, torch.float32)
        actual, expected = self._outputs(rows, width)
        reference(x, residual, expected)
        ours(x, residual, residual)
        torch.testing.assert_close(residual, expected, atol=1e-6, rtol=1e-6)
        reference(residual, None, expected)
        ours(residual, None, actual)
        self._check(actual, expected)

    def headwise_linear(
        self, rows: int, heads: int, inputs: int, outputs: int, copied: int = 0
    ) -> None:
        matrices = [self._matrix(outputs, inputs) for _ in range(heads)]
        ours, reference = self._build(HeadwiseLinear, matrices, copied)
        x = self._random(rows, heads * (copied + inputs))
        actual, expected = self._outputs(rows, heads * (copied + outputs))
        ours(x, actual)
        reference(x.float(), expected)
        self._check(actual, expected)

    def rotary_angles(self, size: int) -> None:
        """Up to positions at which an approximate cosine has no correct digit."""
        ours, reference = self._build(RotaryAngles, torch.logspace(0, -5, size // 2), 1.25)
        positions = torch.tensor([0, 1, 77, 8191, 131_071, 10**6, 10**7]).int().to(self._device)
        actual, expected = self._outputs(len(positions), size, torch.float32)
        ours(positions, actual)
        reference(positions, expected)
        torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)

    def mlp(
        self,
        row_counts: Sequence[int],
        width: int,
        inner: int,
        formats: Sequence[Quantized | None] = (None,),
        activation: Activation = "silu",
        is_gated: bool = True,
    ) -> None:
        """The matrices take the formats in turn."""
        gate, up, down = self._expert(width, inner, cycle(formats), is_gated, has_bias=True)
        gated, linear = self._build(GatedLinear, gate, up, activation), self._build(Linear, down)
        for rows in row_counts:
            for (ours, reference), inputs, outputs in (gated, width, inner), (linear, inner, width):
                x, (actual, expected) = self._random(rows, inputs), self._outputs(rows, outputs)
                if ours.rounds_inputs:
                    _round_to_fp8(x)
                ours(x, actual)
                reference(x.float(), expected)
                self._check(actual, expected)

    def lora(self, row_counts: Sequence[int], inputs: int, outputs: Sequence[int]) -> None:
        """The layer fuses matrices that have so many `outputs`."""
        updates = random_updates(inputs, outputs, self._kernels.dtype)
        pairs = self._build(Lora, updates), self._build(AdapterRows, len(updates))
        for rows in row_counts:
            # Rows have adapters of their own, and then all the same one.
            for ids in torch.randint(len(updates) + 1, (rows,)), torch.ones(rows):
                x, actual = self._random(rows, inputs), self._random(rows, sum(outputs))
                expected = actual.to(torch.float32, copy=True)
                for lora, selected, out in zip(*pairs, (actual, expected), strict=True):
                    selected(ids.to(self._device, torch.int32))
                    lora(x, selected, out)
                self._check(actual, expected)

    def routing(self, rows: int, experts: int, routing: Routing, has_vectors: bool = False) -> None:
        """The vectors are the score bias and the experts' scales."""
        logits = self._random(rows, experts).mul_(2).round_()  # so that there are ties
        vectors = [torch.randn(experts) / 8, torch.rand(experts)] if has_vectors else []
        ids = self._outputs(rows, routing.per_token, torch.int32)
        weights = self._outputs(rows, routing.per_token, torch.float32)
        ours, reference = self._build(TopK, routing, *vectors)
        ours(logits, ids[0], weights[0])
        reference(logits, ids[1], weights[1])
        torch.testing.assert_close(*ids, atol=0, rtol=0)
        torch.testing.assert_close(*weights, atol=1e-6, rtol=1e-5)

    def experts(
        self,
        row_counts: Sequence[int],
        width: int,
        inner: int,
        count: int,
        top_k: int,
        formats: Sequence[Quantized | None] = (None,),
        activation: Activation = "silu",
        is_gated: bool = True,
        has_bias: bool = False,
    ) -> None:
        in_turn = cycle(formats)
        experts = [self._expert(width, inner, in_turn, is_gated, has_bias) for _ in range(count)]
        ours, reference = self._build(FusedExperts, experts, activation, top_k)
        for rows in row_counts:
            # Tokens go to experts of their own, and then all to the same ones.
            for distinct_rows in rows, 1:
                ids = self._empty(rows, top_k, torch.int32)
                ids.copy_(torch.rand(distinct_rows, count).argsort()[:, :top_k])
                weights = self._random(rows, top_k, torch.float32).sigmoid_()
                x, (actual, expected) = self._random(rows, width), self._outputs(rows, width)
                ours(x, ids, weights, actual)
                reference(x.float(), ids, weights, expected)
                # The second matmul's inputs cannot be chosen.
                self._check(
                    actual, expected, _FP8_ROUNDING / self._rounding if ours.rounds_inputs else 1
                )

    def attention(
        self,
        heads: Heads,
        steps: Steps,
        has_norms: bool = False,
        rotated: int | None = None,
        cache_dtype: torch.dtype | None = None,
        normalises_values: bool = False,
        has_sinks: bool = False,
    ) -> None:
        """`rotated` is how many of a head's channels are. By default all are."""
        weights, rotated = (
            1 + torch.randn(2, heads.size) / 4,
            heads.size if rotated is None else rotated,
        )
        norms = HeadNorms(weights[0], weights[1], 1e-2, normalises_values) if has_norms else None
        # Small enough that some keys and values are clamped to e4m3's range.
        fp8 = Fp8Cache(cache_dtype, 0.005 + torch.rand(2, heads.kv) / 50) if cache_dtype else None
        sinks = 2 + torch.randn(heads.queries) if has_sinks else None
        layers = [(heads, norms)]
        if not heads.kv_projections:
            filling = replace(heads, kv_projections=2), norms
            layers = [filling, (heads, norms and norms._replace(key=None))]
        operations = [self._build(PagedAttention, *layer, fp8, sinks) for layer in layers]
        blocks = ceil_div(max(map(sum, zip(*steps, strict=True))), BLOCK_TOKENS)
        cache, reference_cache = (
            scattered_cache(_attention_parts(heads, dtype), len(steps[0]), blocks, self._device)
            for dtype in (cache_dtype or self._kernels.dtype, cache_dtype or torch.float32)
        )
        for spans in spans_of(steps):
            for slot, start, _ in spans if heads.window else ():
                # The blocks before the window have been freed, and their entries name page 0.
                cache.tables[:, slot, : max(0, start + 1 - heads.window) // BLOCK_TOKENS] = 0
            batch, rotation = batch_of(spans, self._device), None
            if rotated:
                angles = batch.positions.cpu()[:, None] * torch.logspace(0, -4, rotated // 2)
                rotation = self._empty(batch.rows, rotated, torch.float32)
                rotation.copy_(torch.cat((angles.cos(), angles.sin()), dim=1))
            self._kernels.plan_step(batch)
            for (own, _), (ours, reference) in zip(layers, operations, strict=True):
                qkv = self._random(
                    batch.rows, (own.queries + own.kv_projections * own.kv) * own.size
                )
                actual, expected = self._outputs(batch.rows, own.queries * own.value_size)
                ours(qkv, rotation, batch, cache, actual)
                reference(qkv.float(), rotation, batch, reference_cache, expected)
                self._check(actual, expected)

    def convolution(
        self, steps: Steps, channels: int, taps: int, has_bias: bool, has_silu: bool
    ) -> None:
        weight, bias = torch.randn(taps, channels), torch.randn(channels) if has_bias else None
        self._step_through_states(
            convolution_parts(channels, taps),
            steps,
            self._build(CausalConvolution, weight, bias, has_silu),
            lambda rows: [self._random(rows, channels)],
            channels,
        )

    def recurrence(
        self,
        heads: StateHeads,
        steps: Steps,
        is_delta_rule: bool,
        step_limits: tuple[float, float] = (0, math.inf),
        repeats_keys: bool = False,
    ) -> None:
        """Repeated keys, written in full, are the hardest case for the chunked delta rule."""
        # From a head that forgets next to nothing, to one that forgets all within a few tokens.
        decay = -torch.logspace(-3, 0.5, heads.values), torch.randn(heads.values)
        operations: tuple[Recurrence, Recurrence]
        if is_delta_rule:
            operations = self._build(GatedDeltaRule, heads, *decay)
        else:
            skip = torch.randn(heads.values)
            operations = self._build(SelectiveScan, heads, *decay, skip, step_limits)
        keys, width = heads.keys * heads.key_size, heads.values * heads.value_size

        def draw_inputs(rows: int) -> list[Tensor]:
            qkv = self._random(rows, 2 * keys + width)
            gates = self._random(rows, (1 + is_delta_rule) * heads.values)
            if repeats_keys:
                qkv[:, : 2 * keys] = qkv[0, :keys].repeat(2)
                gates[:, heads.values :] += 5
            return [qkv, gates]

        parts = recurrent_parts(heads.first_part + heads.values, heads.key_size, heads.value_size)
        # With repeated keys, an output is the small sum of a chunk's updates, each cut to TF32.
        slack = 3 if repeats_keys and self._kernels.dtype == torch.float16 else 1
        self._step_through_states(parts, steps, operations, draw_inputs, width, slack)

    def sampling(self, rows: int, vocab_size: int) -> None:
        pick = random.Random(0)
        parameters = [
            SamplingParameters(
                temperature=pick.choice([0, 1e-30, 1e-4, 0.7, 1, 3]),
                top_k=pick.choice([0, 0, 1, 4, 50, 10**6]),
                top_p=pick.choice([1, 1, 0, 0.3, 0.9]),
                typical_p=pick.choice([1, 1, 0.2, 0.9]),
                min_p=pick.choice([0, 0, 0.05, 1]),
                uniform=pick.choice([0, 2**24 - 1, *pick.sample(range(2**24), 6)]) / 2**24,
                mask=pick.choice([-1, -1, 0, 1]),
            )
            for _ in range(rows)
        ]
        table = torch.tensor(parameters, device=self._device)
        masks = torch.randint(128, (2, ceil_div(vocab_size, 8)), device=self._device).byte() * 2 + 1
        logits = self._random(rows, vocab_size, torch.float32).mul_(3)
        logits[:, 1::4] = -math.inf
        logits[0, 0], logits[1, 0], logits[2] = math.nan, math.inf, -math.inf
        expected_logits = logits.clone()
        chosen, expected = torch.empty(2, rows, dtype=torch.int32, device=self._device)
        ours, reference = self._build(Sample)
        ours(logits, table, masks, chosen)
        reference(expected_logits, table, masks, expected)
        for row, own in enumerate(parameters):
            token, wanted = int(chosen[row]), int(expected[row])
            if row < 3 or own.temperature == 0:
                assert token == wanted, f"token {token}, not {wanted}, with {own}"
                continue
            # Rounding may move a cut-off, or a draw, past a token or two of little probability.
            probs, expected_probs = (x[row].double().softmax(0) for x in (logits, expected_logits))
            assert (probs - expected_probs).abs().sum() < 1e-3, f"filtered wrongly: {own}"
            below, prob = float(probs[:token].sum()), float(probs[token])
            is_due = prob > 0 and below - 1e-5 <= own.uniform <= below + prob + 1e-5
            assert is_due, f"token {token}, not {wanted}, with {own}"

    def _step_through_states(
        self,
        parts: Sequence[int],
        steps: Steps,
        operations: tuple[Callable[..., None], Callable[..., None]],
        draw_inputs: Callable[[int], Sequence[Tensor]],
        width: int,
        slack: float = 1,
    ) -> None:
        """Every other step leaves its states in new blocks, as one that takes snapshots does."""
        ours, reference = operations
        cache = scattered_cache(parts, len(steps[0]), 2, self._device)
        reference_cache, tables = cache._replace(pool=cache.pool.clone()), cache.tables
        spare = tables[:, :, 1].clone()
        for index, spans in enumerate(spans_of(steps)):
            batch, slots = batch_of(spans, self._device), [slot for slot, _, _ in spans]
            read = tables[:, slots, 0]
            tables[:, slots, 1] = spare[:, slots] if index % 2 else read
            snapshots, inputs = cache.pool[read], draw_inputs(batch.rows)
            actual, expected = self._outputs(batch.rows, width)
            self._kernels.plan_step(batch)
            ours(*inputs, batch, cache, actual)
            reference(*(each.float() for each in inputs), batch, reference_cache, expected)
            self._check(actual, expected, slack)
            if index % 2:
                assert cache.pool[read].equal(snapshots), "it changed a snapshot"
                tables[:, slots, 0], spare[:, slots] = spare[:, slots], read

    def _build(
        self, definition: Callable[Concatenate[Kernels, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> tuple[T, T]:
        """The tuned operation, and its definition."""
        ours = self._kernels.build(definition, *args, **kwargs)
        assert ours.name not in self._kernels.untuned, f"{ours.name} has no tuned version"
        return ours, self._reference.build(definition, *args, **kwargs)

    def _check(self, actual: Tensor, expected: Tensor, slack: float = 1) -> None:
        rounding, errors = slack * self._rounding, (actual.float() - expected).abs()
        size = expected.square().mean(dim=1, keepdim=True).sqrt()
        worst, mean = (errors / (size + expected.abs())).max(), (errors / size).mean()
        is_close = worst < 12 * rounding and mean < 2 * rounding
        assert is_close, f"{len(actual)} rows are off by {mean:.2g}, and by up to {worst:.2g}"
        assert all((gap == NAN_BYTE).all() for gap in self._gaps), "it wrote between the rows"

    def _empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._kernels.dtype
        shape = rows, (width + self._row_gap) * dtype.itemsize
        memory = torch.full(shape, NAN_BYTE, dtype=torch.uint8, device=self._device)
        if self._row_gap:
            self._gaps.append(memory[:, : self._row_gap * dtype.itemsize])
        return memory.view(dtype)[:, self._row_gap :]

    def _random(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._empty(rows, width, dtype).copy_(torch.randn(rows, width))

    def _outputs(
        self, rows: int, width: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """For the tuned operation, and for its definition."""
        return self._empty(rows, width, dtype), self._empty(rows, width, dtype or torch.float32)

    def _expert(
        self,
        width: int,
        inner: int,
        formats: Iterator[Quantized | None],
        is_gated: bool,
        has_bias: bool,
    ) -> Expert:
        wide, narrow = torch.randperm(width), torch.randperm(inner)
        matrices = [
            self._weights(rows, order, next(formats))
            for rows, order in ((inner, wide), (inner, wide), (width, narrow))
        ]
        if has_bias:
            biases = [(torch.randn(m.rows) / 4).to(self._kernels.dtype).float() for m in matrices]
            matrices = [replace(m, bias=bias) for m, bias in zip(matrices, biases, strict=True)]
        gate, up, down = matrices
        return Expert(gate, up if is_gated else None, down)

    def _weights(self, rows: int, order: Tensor, quantized: Quantized | None) -> Matrix:
        if quantized is None:
            return self._matrix(rows, len(order))
        columns = order if quantized.is_reordered else torch.arange(len(order))
        return random_codes(rows, LAYOUTS[quantized.layout], columns // quantized.group_size)

    def _matrix(self, rows: int, columns: int) -> FloatMatrix:
        """Its values are exact in the kernels' dtype, so that only the arithmetic can differ."""
        weight = (torch.randn(rows, columns) / math.sqrt(columns)).to(self._kernels.dtype)
        return FloatMatrix(rows, columns, lambda start, stop: weight[start:stop])


def _round_to_fp8(x: Tensor) -> None:
    """Make it exact in FP8, with a power of two as the scale of each row and of each block."""
    x.mul_(64).clamp_(-448, 448).copy_(x.to(torch.float8_e4m3fn))
    x[:, ::FP8_BLOCK] = 448
    x.mul_(2.0 ** -(5 + torch.arange(len(x), device=x.device)[:, None] % 3))


def _attention_parts(heads: Heads, dtype: torch.dtype) -> tuple[int, ...]:
    if heads.latent_size:
        return latent_cache(heads.size, dtype.itemsize).parts
    return kv_cache(heads.kv, heads.size, dtype.itemsize).parts
