"""Paged attention for tensors in transformers' layout. This does not import transformers."""

from collections.abc import Callable

import torch
from torch import Tensor

from plimsoll_shard.kernels.attention import Fp8Cache, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.layers.workspace import Workspace
from plimsoll_shard.spec.decoder import layer_scope
from plimsoll_shard.spec.fallback import FallbackLayer, FallbackSpec
from plimsoll_shard.spec.partition import Rank


class FallbackAttention:
    """The attention of all of a model's layers."""

    def __init__(
        self, spec: FallbackSpec, kernels: Kernels, read_kv_scales: Callable[[str, int], Tensor]
    ) -> None:
        def fp8_cache(index: int, heads: int) -> Fp8Cache | None:
            if (name := spec.options.kv_cache_dtype) is None:
                return None
            return Fp8Cache(getattr(torch, name), read_kv_scales(layer_scope(index), heads))

        self._kernels, self._workspace = kernels, Workspace(kernels)
        self._layers = [
            (
                kernels.build(
                    PagedAttention, _heads(layer), None, fp8_cache(index, layer.kv_heads)
                ),
                {buffer.name: self._workspace.get(buffer) for buffer in layer.workspace(Rank())},
            )
            for index, layer in enumerate(spec.layers)
        ]

    def begin_step(self, batch: Batch) -> None:
        self._workspace.begin_step(batch.rows)
        self._kernels.plan_step(batch)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, batch: Batch
    ) -> Tensor:
        """From three tensors of [1, heads, rows, head size] to [1, rows, heads, head size]."""
        attention, buffers = self._layers[layer]
        qkv, attended = buffers["qkv"].tensor, buffers["attended"].tensor
        parts, head_size = (query, key, value), query.shape[3]
        targets = qkv.unflatten(1, (-1, head_size)).split([part.shape[1] for part in parts], dim=1)
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part[0].transpose(0, 1))
        # No rotation: the model has applied its own position embedding.
        attention(qkv, None, batch, batch.caches[layer], attended)
        # A copy, because the next layer reuses the buffer.
        return attended.to(query.dtype, copy=True).view(1, batch.rows, -1, head_size)


def _heads(layer: FallbackLayer) -> Heads:
    return Heads(
        layer.query_heads, layer.kv_heads, layer.head_size, layer.scale, layer.window, layer.softcap
    )
