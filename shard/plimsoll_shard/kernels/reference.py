"""Every operation in plain torch: the oracle for the other back ends, and the last resort."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_shard.config import BLOCK_TOKENS
from plimsoll_shard.kernels.backend import (
    Attention,
    Batch,
    Expert,
    HeadNorms,
    Heads,
    Knobs,
    Routing,
    Stack,
    Transform,
)
from plimsoll_shard.weights.matrix import Matrix, Quantization

# Attention's scores take memory in proportion to this times the context.
_QUERY_ROWS = 64


class _Dense:
    def __init__(self, matrix: Matrix, dtype: torch.dtype, device: torch.device) -> None:
        self._weight = torch.empty(matrix.rows, matrix.columns, dtype=dtype, device=device)
        for start, piece in matrix.pieces():
            self._weight[start : start + len(piece)] = piece
        self._bias = None if matrix.bias is None else matrix.bias.to(device, dtype)

    def __call__(self, activations: Tensor) -> Tensor:
        return F.linear(activations, self._weight, self._bias)

    def add_to(self, residual: Tensor, activations: Tensor) -> None:
        residual += self(activations)

    def lookup(self, token_ids: Tensor) -> Tensor:
        inside = token_ids.clamp(0, len(self._weight) - 1)
        return torch.where((inside == token_ids)[:, None], self._weight[inside].float(), 0)

    def project(self, activations: Tensor, out: Tensor) -> None:
        out.copy_(self(activations))


class _Quantized:
    """Keeps the codes packed, and expands a few rows of them for each product."""

    def __init__(
        self, matrix: Matrix, how: Quantization, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._groups, self._is_paired = how.groups.to(device), how.bits == 4
        self._pieces = []
        for start, codes in matrix.pieces():
            scales, zeros = how.read(start, start + len(codes))
            if self._is_paired:
                low, high = F.pad(codes, (0, matrix.columns % 2)).chunk(2, dim=1)
                codes = low | high << 4
            self._pieces.append((codes.to(device), scales.to(device), zeros.to(device)))
        self._bias = None if matrix.bias is None else matrix.bias.to(device, dtype)

    def __call__(self, activations: Tensor) -> Tensor:
        groups, parts = self._groups, []
        for codes, scales, zeros in self._pieces:
            if self._is_paired:
                codes = torch.cat((codes & 15, codes >> 4), dim=1)[:, : len(groups)]
            weight = (codes - zeros[:, groups]) * scales[:, groups]
            parts.append(F.linear(activations, weight.to(activations.dtype)))
        product = torch.cat(parts, dim=1)
        return product if self._bias is None else product + self._bias

    def add_to(self, residual: Tensor, activations: Tensor) -> None:
        residual += self(activations)


class _Experts:
    def __init__(
        self, backend: "ReferenceBackend", routing: Routing, experts: Sequence[Expert]
    ) -> None:
        self._routing, self._router = routing, backend.linear(routing.router)
        self._experts = [
            (backend.gated_linear(expert.gate, expert.up), backend.linear(expert.down))
            for expert in experts
        ]

    def add_to(self, residual: Tensor, activations: Tensor, is_crowded: bool) -> None:
        logits = self._router(activations).float() * (not is_crowded)
        ranked = logits.softmax(dim=1).sort(descending=True, stable=True)
        weights, chosen = (part[:, : self._routing.per_row] for part in ranked)
        if self._routing.normalises:
            weights = weights / weights.sum(dim=1, keepdim=True)
        for index in chosen.unique().tolist():
            gate_up, down = self._experts[index]
            rows, places = (chosen == index).nonzero(as_tuple=True)
            residual[rows] += down(gate_up(activations[rows])) * weights[rows, places, None]


class ReferenceBackend:
    name = "reference"
    is_capturable = False
    sums_across_ranks = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = self.qkv_dtype = dtype
        self.device = device

    def settle(self) -> None:
        """Nothing is put off."""

    def record(self, layers: Stack) -> Stack:
        return layers

    def block_elements(self, head_size: int) -> int:
        return 2 * BLOCK_TOKENS * head_size

    def rms_norm(self, weight: Tensor, epsilon: float) -> Transform:
        weight = weight.to(self.device)
        return lambda residual: F.rms_norm(residual, weight.shape, weight, epsilon).to(self.dtype)

    def linear(self, matrix: Matrix) -> _Dense | _Quantized:
        if matrix.quantization is None:
            return _Dense(matrix, self.dtype, self.device)
        return _Quantized(matrix, matrix.quantization, self.dtype, self.device)

    projection = linear

    def vocabulary(self, matrix: Matrix) -> _Dense:
        return _Dense(matrix, self.dtype, self.device)

    def experts(self, routing: Routing, experts: Sequence[Expert]) -> _Experts:
        return _Experts(self, routing, experts)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Transform:
        gates, ups = self.linear(gate), self.linear(up)
        return lambda activations: F.silu(gates(activations)) * ups(activations)

    def attention(self, heads: Heads, norms: HeadNorms | None = None) -> Attention:
        weights = [weight.to(self.device) for weight in (norms[:2] if norms else ())]

        def attend(qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
            by_head = qkv.float().unflatten(1, (-1, heads.size)).transpose(0, 1)
            queries, keys, values = by_head.split([heads.queries, heads.kv, heads.kv])
            if norms:
                queries = F.rms_norm(queries, [heads.size], weights[0], norms.epsilon)
                keys = F.rms_norm(keys, [heads.size], weights[1], norms.epsilon)
            queries, keys = _rotate(queries, batch.rotation), _rotate(keys, batch.rotation)
            cache = cache.view(heads.kv, -1, BLOCK_TOKENS, 2, heads.size).flatten(1, 2)
            lengths = batch.spans[:, 2].tolist()
            places = [_places(batch, *span) for span in batch.spans.tolist()]
            fresh = torch.cat([p[-length:] for p, length in zip(places, lengths, strict=True)])
            cache[:, fresh] = torch.stack((keys, values), dim=2).to(cache.dtype)
            mixed = [
                _attend_span(span_queries, cache[:, span_places].float(), heads)
                for span_queries, span_places in zip(queries.split(lengths, 1), places, strict=True)
            ]
            return torch.cat(mixed, dim=1).transpose(0, 1).flatten(1).to(self.dtype)

        return attend

    def sample(self, logits: Tensor, knobs: Tensor, masks: Tensor, out: Tensor) -> None:
        for index, (row, values) in enumerate(zip(logits, knobs.tolist(), strict=True)):
            row_knobs = Knobs(*values)
            if row_knobs.mask >= 0:
                shifts = torch.arange(8, dtype=torch.uint8, device=self.device)
                bits = masks[int(row_knobs.mask), :, None] >> shifts & 1
                row.masked_fill_(bits.flatten()[: len(row)] == 0, -math.inf)
            out[index] = _sample_row(row, row_knobs)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    (x, y), (cos, sin) = heads.chunk(2, dim=-1), rotation.chunk(2, dim=-1)
    return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1)


def _places(batch: Batch, slot: int, start: int, length: int) -> Tensor:
    """Where in the cache each position of a sequence lies, up to the end of its span."""
    positions = torch.arange(start + length, device=batch.block_tables.device)
    blocks = batch.block_tables[slot, positions // BLOCK_TOKENS].long()
    return blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS


def _attend_span(queries: Tensor, context: Tensor, heads: Heads) -> Tensor:
    keys, values = context[:, None].unbind(dim=3)
    grouped = queries.unflatten(0, (len(keys), -1)) * heads.scale
    positions = torch.arange(context.shape[1], device=context.device)
    own_positions = positions[-queries.shape[1] :].split(_QUERY_ROWS)
    mixed = []
    for rows, own in zip(grouped.split(_QUERY_ROWS, dim=2), own_positions, strict=True):
        scores, age = rows @ keys.mT, own[:, None] - positions
        if heads.softcap:
            scores.div_(heads.softcap).tanh_().mul_(heads.softcap)
        scores.masked_fill_((age < 0) | (age >= (heads.window or len(positions))), -math.inf)
        mixed.append(scores.softmax(dim=-1) @ values)
    return torch.cat(mixed, dim=2).flatten(0, 1)


def _sample_row(logits: Tensor, knobs: Knobs) -> int:
    if not logits.max().isfinite():
        return NO_TOKEN
    if knobs.temperature == 0:
        return int(logits.argmax())
    logits.sub_(logits.max()).div_(knobs.temperature)
    if 0 < knobs.top_k < len(logits):
        logits[logits < logits.topk(int(knobs.top_k)).values[-1]] = -math.inf
    if knobs.top_p < 1:
        _keep_mass(logits, logits, knobs.top_p)
    if knobs.min_p > 0:
        logits[logits - logits.max() < math.log(knobs.min_p)] = -math.inf
    if knobs.typical_p < 1:
        entropy = torch.special.entr(logits.softmax(dim=0)).sum()
        _keep_mass(logits, -(logits.log_softmax(dim=0) + entropy).abs(), knobs.typical_p)
    cumulative = logits.double().softmax(dim=0).cumsum(dim=0)
    return int(torch.searchsorted(cumulative, cumulative[-1] * knobs.uniform, right=True))


def _keep_mass(logits: Tensor, merit: Tensor, mass: float) -> None:
    """Keep the fewest tokens of highest merit that have `mass` of the probability, and any ties."""
    ordered, order = merit.sort(descending=True)
    needed = int((logits.softmax(dim=0)[order].cumsum(dim=0) < mass).sum())
    logits[merit < ordered[min(needed, len(order) - 1)]] = -math.inf
