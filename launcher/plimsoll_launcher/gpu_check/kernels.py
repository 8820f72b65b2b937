"""Compares tuned operations with their torch definitions in float32, on random numbers."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from plimsoll_launcher.gpu_check.random_codes import LAYOUTS, Quantized, random_codes
from plimsoll_proto.sizes import ceil_div, round_up
from plimsoll_shard.kernels.attention import Fp8Cache, HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.kernels.routing import SoftmaxTopK
from plimsoll_shard.kernels.sampling import Sample, SamplingParameters
from plimsoll_shard.spec.cache import BLOCK_TOKENS, PART_ALIGNMENT, kv_cache
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix

P = ParamSpec("P")
T = TypeVar("T", bound=Operation)

# A page of these bytes is NaN in every dtype, as an earlier request may have left it.
_NAN_BYTE = 0xFF


class Comparison:
    """Each method raises AssertionError if the results differ by more than rounding explains."""

    def __init__(self, kernels: Kernels, row_gap: int = 0) -> None:
        """With a `row_gap`, the rows of every tensor are so many elements of NaN apart."""
        torch.manual_seed(0)
        self._kernels, self._device, self._row_gap = kernels, kernels.device, row_gap
        self._reference = Kernels(torch.float32, kernels.device, kernels.max_rows)
        self._rounding = max(1e-5, torch.finfo(kernels.dtype).eps)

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
    ) -> None:
        """The matrices take the formats in turn."""
        gate, up, down = self._expert(width, inner, cycle(formats), has_bias=True)
        gated, linear = self._build(GatedLinear, gate, up, activation), self._build(Linear, down)
        for rows in row_counts:
            for (ours, reference), inputs, outputs in (gated, width, inner), (linear, inner, width):
                x, (actual, expected) = self._random(rows, inputs), self._outputs(rows, outputs)
                ours(x, actual)
                reference(x.float(), expected)
                self._check(actual, expected)

    def routing(self, rows: int, experts: int, top_k: int, normalises: bool) -> None:
        logits = self._random(rows, experts).mul_(2).round_()  # so that there are ties
        ids = self._outputs(rows, top_k, torch.int32)
        weights = self._outputs(rows, top_k, torch.float32)
        ours, reference = self._build(SoftmaxTopK, normalises)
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
    ) -> None:
        in_turn = cycle(formats)
        experts = [self._expert(width, inner, in_turn) for _ in range(count)]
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
                self._check(actual, expected)

    def attention(
        self,
        heads: Heads,
        steps: Sequence[Sequence[int]],
        has_norms: bool = False,
        is_rotated: bool = True,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        """Each step gives every sequence's count of new tokens."""
        weights = 1 + torch.randn(2, heads.size) / 4
        norms = HeadNorms(weights[0], weights[1], 1e-2) if has_norms else None
        # Small enough that some keys and values are clamped to e4m3's range.
        fp8 = Fp8Cache(cache_dtype, 0.005 + torch.rand(2, heads.kv) / 50) if cache_dtype else None
        ours, reference = self._build(PagedAttention, heads, norms, fp8)
        done = [0] * len(steps[0])
        blocks = ceil_div(max(map(sum, zip(*steps, strict=True))), BLOCK_TOKENS)
        cache, reference_cache = (
            scattered_cache(each, heads, len(done), blocks)
            for each in (self._kernels, self._reference)
        )
        for lengths in steps:
            spans = [(slot, done[slot], length) for slot, length in enumerate(lengths) if length]
            done = [before + length for before, length in zip(done, lengths, strict=True)]
            for slot, start, _ in spans if heads.window else ():
                # The blocks before the window have been freed, and their entries name page 0.
                cache.tables[:, slot, : max(0, start + 1 - heads.window) // BLOCK_TOKENS] = 0
            batch, rotation = batch_of(spans, self._device), None
            if is_rotated:
                angles = batch.positions.cpu()[:, None] * torch.logspace(0, -4, heads.size // 2)
                rotation = self._empty(batch.rows, heads.size, torch.float32)
                rotation.copy_(torch.cat((angles.cos(), angles.sin()), dim=1))
            qkv = self._random(batch.rows, (heads.queries + 2 * heads.kv) * heads.size)
            actual, expected = self._outputs(batch.rows, heads.queries * heads.size)
            self._kernels.plan_step(batch)
            ours(qkv, rotation, batch, cache, actual)
            reference(qkv.float(), rotation, batch, reference_cache, expected)
            self._check(actual, expected)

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

    def _build(
        self, definition: Callable[Concatenate[Kernels, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> tuple[T, T]:
        """The tuned operation, and its definition."""
        ours = self._kernels.build(definition, *args, **kwargs)
        assert ours.name not in self._kernels.untuned, f"{ours.name} has no tuned version"
        return ours, self._reference.build(definition, *args, **kwargs)

    def _check(self, actual: Tensor, expected: Tensor) -> None:
        rounding, errors = self._rounding, (actual.float() - expected).abs()
        size = expected.square().mean(dim=1, keepdim=True).sqrt()
        worst, mean = (errors / (size + expected.abs())).max(), (errors / size).mean()
        is_close = worst < 12 * rounding and mean < 2 * rounding
        assert is_close, f"{len(actual)} rows are off by {mean:.2g}, and by up to {worst:.2g}"

    def _empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._kernels.dtype
        shape = rows, (width + self._row_gap) * dtype.itemsize
        memory = torch.full(shape, _NAN_BYTE, dtype=torch.uint8, device=self._device)
        return memory.view(dtype)[:, :width]

    def _random(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._empty(rows, width, dtype).copy_(torch.randn(rows, width))

    def _outputs(
        self, rows: int, width: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """For the tuned operation, and for its definition."""
        return self._empty(rows, width, dtype), self._empty(rows, width, dtype or torch.float32)

    def _expert(
        self, width: int, inner: int, formats: Iterator[Quantized | None], has_bias: bool = False
    ) -> Expert:
        wide, narrow = torch.randperm(width), torch.randperm(inner)
        matrices = [
            self._weights(rows, order, next(formats))
            for rows, order in ((inner, wide), (inner, wide), (width, narrow))
        ]
        if has_bias:
            biases = [(torch.randn(m.rows) / 4).to(self._kernels.dtype).float() for m in matrices]
            matrices = [replace(m, bias=bias) for m, bias in zip(matrices, biases, strict=True)]
        return Expert(*matrices)

    def _weights(self, rows: int, order: Tensor, quantized: Quantized | None) -> Matrix:
        if quantized is None:
            return self._matrix(rows, len(order))
        columns = order if quantized.is_reordered else torch.arange(len(order))
        return random_codes(rows, LAYOUTS[quantized.layout], columns // quantized.group_size)

    def _matrix(self, rows: int, columns: int) -> FloatMatrix:
        """Its values are exact in the kernels' dtype, so that only the arithmetic can differ."""
        weight = (torch.randn(rows, columns) / math.sqrt(columns)).to(self._kernels.dtype)
        return FloatMatrix(rows, columns, lambda start, stop: weight[start:stop])


def batch_of(spans: Sequence[tuple[int, int, int]], device: torch.device) -> Batch:
    """Each span is a slot, a first position and a number of tokens."""
    slots = [slot for slot, _, length in spans for _ in range(length)]
    positions = [start + row for _, start, length in spans for row in range(length)]
    by_row = torch.tensor([[0] * len(slots), slots, positions], dtype=torch.int32, device=device)
    return Batch(len(slots), by_row.new_tensor(spans), by_row[0], by_row[1], by_row[2], caches=())


def scattered_cache(kernels: Kernels, heads: Heads, slots: int, blocks: int) -> PagedCache:
    """A pool of NaN, whose pages hold two heads each and are in no order. Page 0 is unused."""
    head_bytes = round_up(kv_cache(1, heads.size, kernels.dtype.itemsize).parts[0], PART_ALIGNMENT)
    places = [((head + 1) // 2, (head + 1) % 2 * head_bytes) for head in range(heads.kv)]
    pages = (places[-1][0] + 1) * slots * blocks
    return PagedCache(
        torch.full((1 + pages, 2 * head_bytes), _NAN_BYTE, dtype=torch.uint8).to(kernels.device),
        (1 + torch.randperm(pages)).view(-1, slots, blocks).to(kernels.device, torch.int32),
        torch.tensor(places, dtype=torch.int32, device=kernels.device),
    )
