"""Paged attention for tensors in transformers' layout. This does not import transformers."""

from torch import Tensor

from plimsoll_shard.kernels.attention import Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.layers.base import Resources, Shared
from plimsoll_shard.spec.decoder import layer_scope
from plimsoll_shard.spec.fallback import FallbackLayer, FallbackSpec
from plimsoll_shard.weights.matrix import as_slice


class FallbackAttention:
    """The attention of all of a model's layers."""

    def __init__(self, spec: FallbackSpec, shared: Shared) -> None:
        self._kernels, self._workspace = shared.kernels, shared.workspace
        self._layers = [
            _Layer(layer, Resources(layer, layer_scope(index), shared))
            for index, layer in enumerate(spec.layers)
        ]

    def begin_step(self, batch: Batch) -> None:
        self._workspace.begin_step(batch.rows)
        self._kernels.plan_step(batch)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, batch: Batch
    ) -> Tensor:
        """From three tensors of [1, heads, rows, head size] to [1, rows, heads, head size]."""
        return self._layers[layer]((query, key, value), batch, batch.caches[layer])


class _Layer:
    def __init__(self, spec: FallbackLayer, resources: Resources) -> None:
        queries, kv = spec.own_heads(resources.rank)
        heads = Heads(len(queries), len(kv), spec.head_size, spec.scale, spec.window, spec.softcap)
        fp8 = resources.fp8_cache("kv_scales")
        self._attention = resources.kernels.build(PagedAttention, heads, None, fp8)
        self._qkv, self._attended = resources.buffer("qkv"), resources.buffer("attended")
        self._spec, self._group, self._own = spec, resources.group, (queries, kv, kv)

    def __call__(self, parts: tuple[Tensor, ...], batch: Batch, cache: PagedCache) -> Tensor:
        spec, qkv, dtype = self._spec, self._qkv.tensor, parts[0].dtype
        targets = qkv.unflatten(1, (-1, spec.head_size)).split(list(map(len, self._own)), dim=1)
        for target, part, own in zip(targets, parts, self._own, strict=True):
            target.copy_(part[0, as_slice(own)].transpose(0, 1))
        # No rotation: the model has applied its own position embedding.
        self._attention(qkv, None, batch, cache, self._attended.tensor)
        attended: Tensor = self._attended.tensor.unflatten(1, (-1, spec.head_size))
        if len(self._own[0]) == spec.query_heads:
            return attended.to(dtype, copy=True)[None]  # the next layer reuses the buffer
        whole = attended.new_zeros(batch.rows, spec.query_heads, spec.head_size, dtype=dtype)
        whole[:, as_slice(self._own[0])] = attended
        if spec.gathers_heads:
            self._group.all_reduce(whole)
        return whole[None]
