"""Paged attention. csrc/kernels.h gives the order of the keys and values in a block."""

from torch import Tensor

from plimsoll_shard.kernels.attention import Fp8Cache, HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.arguments import address, as_floats, dtype_name, paged_cache, rows
from plimsoll_shard.kernels.cpu.runtime import Runtime


class CpuPagedAttention(PagedAttention):
    is_capturable = True

    def __init__(
        self,
        kernels: Runtime,
        heads: Heads,
        norms: HeadNorms | None = None,
        fp8: Fp8Cache | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self._library = kernels.library
        query_norm, key_norm, epsilon, normalises_values = norms or (None, None, 0, False)
        vectors = sinks, query_norm, key_norm, fp8 and fp8.scales
        self._weights = [None if each is None else as_floats(each) for each in vectors]
        *weights, scales = map(address, self._weights)
        shape = heads.queries, heads.kv, heads.size, heads.scale, heads.window, heads.softcap
        variant = heads.kv_projections, heads.latent_size, *(heads.query_scaling or (0, 1))
        cache = _kernels.CacheFormat[dtype_name(fp8.dtype) if fp8 else "model"]
        self._settings = _kernels.Heads(
            *shape, *variant, *weights, epsilon, normalises_values, cache, scales
        )
        kernels.reserve_scratch(self._library.attention_scratch_bytes(kernels.max_rows))

    def __call__(
        self, qkv: Tensor, rotation: Tensor | None, batch: Batch, cache: PagedCache, out: Tensor
    ) -> None:
        self._library.attention(
            self._settings,
            paged_cache(cache),
            rows(batch.spans, "spans"),
            rows(qkv),
            None if rotation is None else rows(rotation),
            rows(out),
        )
