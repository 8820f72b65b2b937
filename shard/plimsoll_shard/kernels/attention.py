"""Paged attention, fused with what comes before it: QK norm, RoPE and the KV cache write."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.spec.cache import BLOCK_TOKENS
from plimsoll_shard.weights.codes import as_integers

# Scores exist for this many queries and keys at a time, however long the context is.
_QUERY_TILE, _KEY_TILE = 128, 1024


@dataclass(frozen=True)
class Heads:
    """The head counts and settings of one layer's attention, on one rank."""

    queries: int
    kv: int
    size: int
    scale: float
    window: int = 0  # how many tokens a token sees, itself included; 0 is all
    softcap: float = 0  # scaled scores become softcap * tanh(score / softcap); 0 is off
    # How many runs of KV heads follow the queries in a row: 2 for keys and then values, 1 if the
    # values are the keys before their norm and rotation, or 0 if another layer fills the cache.
    kv_projections: int = 2
    # If not 0, a value is the last so many channels of its key, and only the key is cached. They
    # are neither normalised nor rotated, and there is one KV projection.
    latent_size: int = 0
    # (beta, period): queries are multiplied by 1 + beta * ln(1 + position // period).
    query_scaling: tuple[float, int] | None = None

    @property
    def value_size(self) -> int:
        return self.latent_size or self.size


class HeadNorms(NamedTuple):
    """RMS norms over each query head and each key head, before the rotation."""

    query: Tensor
    key: Tensor | None  # None if there are no keys
    epsilon: float
    normalises_values: bool = False  # too, with no weight


class Fp8Cache(NamedTuple):
    """An 8-bit cache holds key / scale and value / scale, rounded and clamped to its range."""

    dtype: torch.dtype  # float8_e4m3fn or float8_e5m2
    scales: Tensor  # float32 [2, KV heads]: of the keys, and of the values; a latent has the first


class PagedAttention(Operation):
    """Each back end chooses its own layout for one KV head's keys and values within a block."""

    name = "attention"
    is_capturable = False

    def __init__(
        self,
        kernels: Kernels,
        heads: Heads,
        norms: HeadNorms | None = None,
        fp8: Fp8Cache | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """`sinks` has a score for each query head, which joins the softmax and has no value."""
        self._heads, self._dtype = heads, fp8.dtype if fp8 else kernels.dtype
        self._scales = None if fp8 is None else fp8.scales.to(kernels.device)
        self._sinks = None if sinks is None else sinks.to(kernels.device)
        self._norms = norms and norms._replace(
            query=norms.query.to(kernels.device),
            key=None if norms.key is None else norms.key.to(kernels.device),
        )

    def __call__(
        self, qkv: Tensor, rotation: Tensor | None, batch: Batch, cache: PagedCache, out: Tensor
    ) -> None:
        """A row of `qkv` has the query, key and value heads, in the output dtype.

        `rotation` is from RotaryAngles, and applies to as many of a head's first channels as it is
        wide. None is no position embedding. `out` has the activation dtype. Every row's key and
        value is written before any row attends, since one sequence may read blocks that another
        fills in the same step.
        """
        heads = self._heads
        by_head = qkv.float().unflatten(1, (-1, heads.size)).transpose(0, 1)
        queries = by_head[: heads.queries]
        if heads.kv_projections:
            keys, values = by_head[heads.queries :][: heads.kv], by_head[-heads.kv :]
            self._write_cache(keys, values, rotation, batch, cache)
        if norms := self._norms:
            queries = F.rms_norm(queries, [heads.size], norms.query, norms.epsilon)
        if heads.query_scaling:
            beta, period = heads.query_scaling
            queries = queries * (1 + beta * (batch.positions[:, None] // period).log1p())

        queries, row = _rotate(queries, rotation).unflatten(0, (heads.kv, -1)) * heads.scale, 0
        for slot, start, length in batch.spans.tolist():
            for first in range(0, length, _QUERY_TILE):
                rows = slice(row + first, row + min(first + _QUERY_TILE, length))
                attended = self._attend(queries[:, :, rows], slot, start + first, cache)
                out[rows] = attended.permute(2, 0, 1, 3).flatten(1)
            row += length

    def _write_cache(
        self, keys: Tensor, values: Tensor, rotation: Tensor | None, batch: Batch, cache: PagedCache
    ) -> None:
        if norms := self._norms:
            keys = F.rms_norm(keys, keys.shape[2:], norms.key, norms.epsilon)
            if norms.normalises_values:
                values = F.rms_norm(values, values.shape[2:], eps=norms.epsilon)
        entries = torch.stack((_rotate(keys, rotation), values)[: self._vectors], dim=2)
        if self._scales is not None:
            largest = torch.finfo(self._dtype).max
            entries = (entries / self._entry_scales()).clamp_(-largest, largest)
        addresses = self._addresses(cache, batch.slots, batch.positions)
        self._entries(cache)[addresses] = as_integers(entries.flatten(2).to(self._dtype))

    @property
    def _vectors(self) -> int:
        """How many the cache has for each token and KV head."""
        return 1 if self._heads.latent_size else 2

    def _entry_scales(self) -> Tensor:
        """For entries of the shape [KV head, token, key or value, channel]."""
        assert self._scales is not None
        return self._scales.T[:, None, : self._vectors, None]

    def _entries(self, cache: PagedCache) -> Tensor:
        """A view whose row i has the bits of the key and value that start at element i."""
        elements = as_integers(cache.pool.view(self._dtype)).view(-1)
        return elements.unfold(0, self._vectors * self._heads.size, 1)

    def _addresses(self, cache: PagedCache, slots: Tensor | int, positions: Tensor) -> Tensor:
        """The rows of `_entries` for [KV head, token]."""
        tables, offsets = cache.places.long().T[:, :, None]
        pages = cache.tables[tables, slots, positions // BLOCK_TOKENS].long()
        starts: Tensor = (pages * cache.pool.shape[1] + offsets) // self._dtype.itemsize
        return starts + positions % BLOCK_TOKENS * self._vectors * self._heads.size

    def _attend(self, queries: Tensor, slot: int, start: int, cache: PagedCache) -> Tensor:
        """`queries` is [KV head, query head, token, size]. An online softmax merges tiles."""
        heads, device, stop = self._heads, queries.device, start + queries.shape[2]
        window, own = heads.window or stop, torch.arange(start, stop, device=device)
        highest = queries.new_full((*queries.shape[:3], 1), torch.finfo(torch.float32).min)
        total, attended = (
            torch.zeros_like(highest),
            torch.zeros_like(queries[..., -heads.value_size :]),
        )
        for first in range(max(0, start + 1 - window), stop, _KEY_TILE):
            seen = torch.arange(first, min(first + _KEY_TILE, stop), device=device)
            tile = self._entries(cache)[self._addresses(cache, slot, seen)]
            tile = tile.view(self._dtype).float().unflatten(2, (self._vectors, -1))
            if self._scales is not None:
                tile = tile * self._entry_scales()
            keys, values = tile[:, None, :, 0], tile[:, None, :, -1, -heads.value_size :]
            scores, age = queries @ keys.mT, own[:, None] - seen
            if heads.softcap:
                scores.div_(heads.softcap).tanh_().mul_(heads.softcap)
            scores.masked_fill_((age < 0) | (age >= window), -math.inf)
            raised = highest.maximum(scores.amax(dim=3, keepdim=True))
            weights, fading = scores.sub_(raised).exp_(), (highest - raised).exp_()
            highest, total = raised, total * fading + weights.sum(dim=3, keepdim=True)
            attended = attended * fading + weights @ values
        if self._sinks is not None:
            total += (self._sinks.view(heads.kv, -1, 1, 1) - highest).exp_()
        return attended / total


def _rotate(heads: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return heads
    cos, sin = rotation.chunk(2, dim=-1)
    x, y, rest = heads.tensor_split([cos.shape[-1], rotation.shape[-1]], dim=-1)
    return torch.cat((x * cos - y * sin, y * cos + x * sin, rest), dim=-1)
