"""Compares a back end's kernels with the reference's, in float32, on random numbers."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from plimsoll_shard.kernels.backend import Backend, Batch, Expert, HeadNorms, Heads, Knobs, Routing
from plimsoll_shard.kernels.reference import ReferenceBackend
from torch import Tensor

from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.spec.cache import BLOCK_TOKENS
from plimsoll_shard.spec.workspace import LOGIT_ROWS
from plimsoll_shard.weights.matrix import Matrix, Quantization


class Codes(NamedTuple):
    """How a random matrix is quantized."""

    bits: int
    group_size: int
    is_reordered: bool = False


class Comparison:
    """Each method raises AssertionError if the results differ by more than rounding explains."""

    def __init__(self, backend: Backend) -> None:
        torch.manual_seed(0)
        self._backend, self._device = backend, backend.device
        self._exact: Backend = ReferenceBackend(torch.float32, backend.device)
        self._rounding = max(1e-5, torch.finfo(backend.dtype).eps)

    def vocabulary(self, tokens: int, width: int) -> None:
        matrix = self._matrix(tokens, width)
        ours, exact = self._backend.vocabulary(matrix), self._exact.vocabulary(matrix)
        ids = torch.tensor([0, tokens - 1, -1, tokens, 1], dtype=torch.int32, device=self._device)
        torch.testing.assert_close(ours.lookup(ids), exact.lookup(ids), atol=0, rtol=0)
        x = self._activations(len(ids), width)
        logits, expected = torch.empty(2, LOGIT_ROWS, tokens, device=self._device)[:, : len(ids)]
        ours.project(x, logits)
        exact.project(x.float(), expected)
        self._check(logits, expected)

    def feed_forward(
        self, row_counts: Sequence[int], width: int, inner: int, codes: Codes | None = None
    ) -> None:
        """Products, the gated activation, and norms with and without an addition."""
        expert, weight = (
            self._expert(width, inner, codes, has_bias=True),
            1 + torch.randn(width) / 4,
        )
        networks = [
            (b, b.rms_norm(weight, 1e-2), b.gated_linear(*expert[:2]), b.projection(expert.down))
            for b in (self._backend, self._exact)
        ]
        for rows in row_counts:
            start, results = torch.randn(rows, width, device=self._device), []
            for backend, norm, gate_up, down in networks:
                residual = start.clone()
                for _ in range(2):
                    down.add_to(residual, gate_up(norm(residual)))
                backend.settle()
                results.append(residual - start)
            self._check(*results)

    def experts(
        self,
        row_counts: Sequence[int],
        width: int,
        inner: int,
        count: int,
        per_row: int,
        codes: Codes | None = None,
    ) -> None:
        # Each logit is one activation, and so exact: rounding cannot change a choice.
        picks = torch.eye(count, width)
        routing = Routing(Matrix(count, width, lambda a, b: picks[a:b]), per_row, per_row % 2 == 0)
        experts = [self._expert(width, inner, codes) for _ in range(count)]
        ours, exact = (b.experts(routing, experts) for b in (self._backend, self._exact))
        for rows in row_counts:
            for is_crowded in False, True:
                x = self._activations(rows, width)
                actual, expected = torch.ones(2, rows, width, device=self._device)
                ours.add_to(actual, x, is_crowded)
                self._backend.settle()
                exact.add_to(expected, x.float(), is_crowded)
                self._check(actual - 1, expected - 1)

    def attention(
        self, heads: Heads, steps: Sequence[Sequence[int]], has_norms: bool = False
    ) -> None:
        """Each step gives every sequence's count of new tokens. Their blocks are scattered."""
        weights = 1 + torch.randn(2, heads.size) / 4
        norms = HeadNorms(weights[0], weights[1], 1e-2) if has_norms else None
        done, backends = [0] * len(steps[0]), (self._backend, self._exact)
        per_slot = ceil_div(max(map(sum, zip(*steps, strict=True))), BLOCK_TOKENS)
        tables = torch.randperm(len(done) * per_slot).view(-1, per_slot).int().to(self._device)
        attends = [backend.attention(heads, norms) for backend in backends]
        # NaN is what an earlier request may have left behind.
        shapes = [(heads.kv, tables.numel(), b.block_elements(heads.size)) for b in backends]
        caches = [
            torch.full(shape, math.nan, dtype=backend.dtype, device=self._device)
            for shape, backend in zip(shapes, backends, strict=True)
        ]
        for lengths in steps:
            spans = [(slot, done[slot], length) for slot, length in enumerate(lengths) if length]
            done = [before + length for before, length in zip(done, lengths, strict=True)]
            positions = torch.cat([torch.arange(start, start + n) for _, start, n in spans])
            angles = positions[:, None] * torch.logspace(0, -4, heads.size // 2)
            batch = Batch(
                torch.tensor(spans, dtype=torch.int32, device=self._device),
                tables,
                positions.int().to(self._device),
                torch.cat((angles.cos(), angles.sin()), dim=1).to(self._device),
            )
            qkv = self._activations(len(positions), (heads.queries + 2 * heads.kv) * heads.size)
            expected = attends[1](qkv.float(), batch, caches[1])
            self._check(attends[0](qkv, batch, caches[0]), expected)

    def sampling(self, rows: int, tokens: int) -> None:
        pick = random.Random(0)
        knobs = [
            Knobs(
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
        table = torch.tensor(knobs, device=self._device)
        masks = torch.randint(128, (2, ceil_div(tokens, 8)), device=self._device).byte() * 2 + 1
        logits = 3 * torch.randn(rows, tokens, device=self._device)
        logits[:, 1::4] = -math.inf
        logits[0, 0], logits[1, 0], logits[2] = math.nan, math.inf, -math.inf
        left, expected_left = logits.clone(), logits.clone()
        chosen, expected = torch.empty(2, rows, dtype=torch.int32, device=self._device)
        self._backend.sample(left, table, masks, chosen)
        self._exact.sample(expected_left, table, masks, expected)
        for row, row_knobs in enumerate(knobs):
            token, wanted = int(chosen[row]), int(expected[row])
            if row < 3 or row_knobs.temperature == 0:
                assert token == wanted, f"token {token}, not {wanted}, with {row_knobs}"
                continue
            # Rounding may move a cut-off, or a draw, past a token or two of little weight.
            shares, wanted_shares = (x[row].double().softmax(0) for x in (left, expected_left))
            assert (shares - wanted_shares).abs().sum() < 1e-3, f"filtered wrongly: {row_knobs}"
            below, share = float(shares[:token].sum()), float(shares[token])
            is_due = share > 0 and below - 1e-5 <= row_knobs.uniform <= below + share + 1e-5
            assert is_due, f"token {token}, not {wanted}, with {row_knobs}"

    def _check(self, actual: Tensor, expected: Tensor) -> None:
        rounding, errors = self._rounding, (actual.float() - expected).abs()
        size = expected.square().mean(dim=1, keepdim=True).sqrt()
        worst, mean = (errors / (size + expected.abs())).max(), (errors / size).mean()
        is_close = worst < 12 * rounding and mean < 2 * rounding
        assert is_close, f"{len(actual)} rows are off by {mean:.2g}, and by up to {worst:.2g}"

    def _activations(self, rows: int, width: int) -> Tensor:
        return torch.randn(rows, width).to(self._device, self._backend.dtype)

    def _expert(
        self, width: int, inner: int, codes: Codes | None, has_bias: bool = False
    ) -> Expert:
        wide, narrow = torch.randperm(width), torch.randperm(inner)
        parts = (inner, wide), (inner, wide), (width, narrow)
        matrices = [
            self._matrix(rows, len(order)) if codes is None else _quantized(rows, order, codes)
            for rows, order in parts
        ]
        if has_bias:
            biases = [(torch.randn(m.rows) / 4).to(self._backend.dtype).float() for m in matrices]
            matrices = [replace(m, bias=bias) for m, bias in zip(matrices, biases, strict=True)]
        return Expert(*matrices)

    def _matrix(self, rows: int, columns: int) -> Matrix:
        """Its values are exact in the back end's format, so that only the arithmetic can differ."""
        weight = (torch.randn(rows, columns) / math.sqrt(columns)).to(self._backend.dtype)
        return Matrix(rows, columns, lambda start, stop: weight[start:stop])


def _quantized(rows: int, order: Tensor, codes: Codes) -> Matrix:
    columns, levels = len(order), 2**codes.bits
    groups = (order if codes.is_reordered else torch.arange(columns)) // codes.group_size
    shape = rows, int(groups.max()) + 1
    values = torch.randint(levels, (rows, columns), dtype=torch.uint8)
    scales = (1 + torch.rand(shape)) / (levels * math.sqrt(columns))
    scales = scales.half().float() if codes.bits == 4 else scales
    zeros = F.pad(torch.randint(levels, shape).float()[1:], (0, 0, 1, 0), value=levels)
    how = Quantization(codes.bits, groups, lambda a, b: (scales[a:b], zeros[a:b]))
    return Matrix(rows, columns, lambda start, stop: values[start:stop], None, how)
