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
    ) -> None:
        self._library = kernels.library
        self._norms = norms and HeadNorms(
            as_floats(norms.query), as_floats(norms.key), norms.epsilon
        )
        query_norm, key_norm, epsilon = self._norms or (None, None, 0)
        shape = heads.queries, heads.kv, heads.size, heads.scale, heads.window, heads.softcap
        self._scales = None if fp8 is None else as_floats(fp8.scales)
        cache = _kernels.CacheFormat[dtype_name(fp8.dtype) if fp8 else "model"]
        self._settings = _kernels.Heads(
            *shape, address(query_norm), address(key_norm), epsilon, cache, address(self._scales)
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
