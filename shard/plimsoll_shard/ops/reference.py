"""Every operation in plain torch: the oracle for the other back ends, and the last resort."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_proto import NO_TOKEN
from plimsoll_shard.config import BLOCK_TOKENS
from plimsoll_shard.ops.backend import Attention, Batch, Knobs, Transform
from plimsoll_shard.weights.matrix import Matrix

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


class ReferenceBackend:
    name = "reference"

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def block_elements(self, head_size: int) -> int:
        return 2 * BLOCK_TOKENS * head_size

    def rms_norm(self, weight: Tensor, epsilon: float) -> Transform:
        weight = weight.to(self.device)
        return lambda residual: F.rms_norm(residual, weight.shape, weight, epsilon).to(self.dtype)

    def linear(self, matrix: Matrix) -> _Dense:
        return _Dense(matrix, self.dtype, self.device)

    projection = vocabulary = linear

    def gated_linear(self, gate: Matrix, up: Matrix) -> Transform:
        gates, ups = self.linear(gate), self.linear(up)
        return lambda activations: F.silu(gates(activations)) * ups(activations)

    def attention(self, query_heads: int, kv_heads: int, head_size: int) -> Attention:
        def attend(qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
            heads = qkv.float().unflatten(1, (-1, head_size)).transpose(0, 1)
            queries, keys, values = heads.split([query_heads, kv_heads, kv_heads])
            queries, keys = _rotate(queries, batch.rotation), _rotate(keys, batch.rotation)
            cache = cache.view(kv_heads, -1, BLOCK_TOKENS, 2, head_size).flatten(1, 2)
            lengths = batch.spans[:, 2].tolist()
            places = [_places(batch, *span) for span in batch.spans.tolist()]
            fresh = torch.cat([p[-length:] for p, length in zip(places, lengths, strict=True)])
            cache[:, fresh] = torch.stack((keys, values), dim=2).to(cache.dtype)
            mixed = [
                _attend_span(span_queries, cache[:, span_places].float())
                for span_queries, span_places in zip(queries.split(lengths, 1), places, strict=True)
            ]
            return torch.cat(mixed, dim=1).transpose(0, 1).flatten(1).to(self.dtype)

        return attend

    def sample(self, logits: Tensor, knobs: list[Knobs], out: Tensor) -> None:
        for index, (row, row_knobs) in enumerate(zip(logits, knobs, strict=True)):
            out[index] = _sample_row(row, row_knobs)


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    (x, y), (cos, sin) = heads.chunk(2, dim=-1), rotation.chunk(2, dim=-1)
    return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1)


def _places(batch: Batch, slot: int, start: int, length: int) -> Tensor:
    """Where in the cache each position of a sequence lies, up to the end of its span."""
    positions = torch.arange(start + length, device=batch.block_tables.device)
    blocks = batch.block_tables[slot, positions // BLOCK_TOKENS].long()
    return blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS


def _attend_span(queries: Tensor, context: Tensor) -> Tensor:
    keys, values = context[:, None].unbind(dim=3)
    grouped = queries.unflatten(0, (len(keys), -1)) / math.sqrt(queries.shape[-1])
    positions = torch.arange(context.shape[1], device=context.device)
    own_positions = positions[-queries.shape[1] :].split(_QUERY_ROWS)
    mixed = []
    for rows, own in zip(grouped.split(_QUERY_ROWS, dim=2), own_positions, strict=True):
        scores = (rows @ keys.mT).masked_fill_(positions > own[:, None], -math.inf)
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
