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


class HeadNorms(NamedTuple):
    """RMS norms over each query head and each key head, before the rotation."""

    query: Tensor
    key: Tensor
    epsilon: float


class Fp8Cache(NamedTuple):
    """An 8-bit cache holds key / scale and value / scale, rounded and clamped to its range."""

    dtype: torch.dtype  # float8_e4m3fn or float8_e5m2
    scales: Tensor  # float32 [2, KV heads]: of the keys, and of the values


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
    ) -> None:
        self._heads, self._dtype = heads, fp8.dtype if fp8 else kernels.dtype
        self._scales = None if fp8 is None else fp8.scales.to(kernels.device)
        self._norms = norms and HeadNorms(
            norms.query.to(kernels.device), norms.key.to(kernels.device), norms.epsilon
        )

    def __call__(
        self, qkv: Tensor, rotation: Tensor | None, batch: Batch, cache: PagedCache, out: Tensor
    ) -> None:
        """A row of `qkv` has the query, key and value heads, in the output dtype.

        `rotation` is from RotaryAngles, or None for no position embedding. `out` has the activation
        dtype. Every row's key and value is written before any row attends, since one sequence may
        read blocks that another fills in the same step.
        """
        heads = self._heads
        by_head = qkv.float().unflatten(1, (-1, heads.size)).transpose(0, 1)
        queries, keys, values = by_head.split([heads.queries, heads.kv, heads.kv])
        if norms := self._norms:
            queries = F.rms_norm(queries, [heads.size], norms.query, norms.epsilon)
            keys = F.rms_norm(keys, [heads.size], norms.key, norms.epsilon)
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        if self._scales is not None:
            largest = torch.finfo(self._dtype).max
            scaled = torch.stack((keys, values)) / self._scales[:, :, None, None]
            keys, values = scaled.clamp_(-largest, largest)
        addresses = self._addresses(cache, batch.slots, batch.positions)
        self._entries(cache)[addresses] = as_integers(torch.cat((keys, values), 2).to(self._dtype))

        queries, row = queries.unflatten(0, (heads.kv, -1)) * heads.scale, 0
        for slot, start, length in batch.spans.tolist():
            for first in range(0, length, _QUERY_TILE):
                rows = slice(row + first, row + min(first + _QUERY_TILE, length))
                attended = self._attend(queries[:, :, rows], slot, start + first, cache)
                out[rows] = attended.permute(2, 0, 1, 3).flatten(1)
            row += length

    def _entries(self, cache: PagedCache) -> Tensor:
        """A view whose row i has the bits of the key and value that start at element i."""
        return as_integers(cache.pool.view(self._dtype)).view(-1).unfold(0, 2 * self._heads.size, 1)

    def _addresses(self, cache: PagedCache, slots: Tensor | int, positions: Tensor) -> Tensor:
        """The rows of `_entries` for [KV head, token]."""
        tables, offsets = cache.places.long().T[:, :, None]
        pages = cache.tables[tables, slots, positions // BLOCK_TOKENS].long()
        starts: Tensor = (pages * cache.pool.shape[1] + offsets) // self._dtype.itemsize
        return starts + positions % BLOCK_TOKENS * 2 * self._heads.size

    def _attend(self, queries: Tensor, slot: int, start: int, cache: PagedCache) -> Tensor:
        """`queries` is [KV head, query head, token, size]. An online softmax merges tiles."""
        heads, device, stop = self._heads, queries.device, start + queries.shape[2]
        window, own = heads.window or stop, torch.arange(start, stop, device=device)
        highest = queries.new_full((*queries.shape[:3], 1), torch.finfo(torch.float32).min)
        total, attended = torch.zeros_like(highest), torch.zeros_like(queries)
        for first in range(max(0, start + 1 - window), stop, _KEY_TILE):
            seen = torch.arange(first, min(first + _KEY_TILE, stop), device=device)
            tile = self._entries(cache)[self._addresses(cache, slot, seen)]
            keys, values = tile.view(self._dtype).float()[:, None].chunk(2, dim=3)
            if self._scales is not None:
                keys, values = torch.stack((keys, values)) * self._scales[:, :, None, None, None]
            scores, age = queries @ keys.mT, own[:, None] - seen
            if heads.softcap:
                scores.div_(heads.softcap).tanh_().mul_(heads.softcap)
            scores.masked_fill_((age < 0) | (age >= window), -math.inf)
            raised = highest.maximum(scores.amax(dim=3, keepdim=True))
            weights, fading = scores.sub_(raised).exp_(), (highest - raised).exp_()
            highest, total = raised, total * fading + weights.sum(dim=3, keepdim=True)
            attended = attended * fading + weights @ values
        return attended / total


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    (x, y), (cos, sin) = heads.chunk(2, dim=-1), rotation.chunk(2, dim=-1)
    return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1)
