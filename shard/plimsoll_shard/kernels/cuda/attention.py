"""Paged attention in three launches: rotate and cache, attend, and merge the KV chunks."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from plimsoll_shard.kernels.attention import Fp8Cache, HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.cuda import attention_kernels
from plimsoll_shard.kernels.cuda.attention_plan import Tiling, is_decode
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.cuda.tiles import padded_head_size

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels

# Contexts are split into enough KV chunks for each SM to get this many programs.
_PROGRAMS_PER_SM = 3
# How many rows of partial results the merge loads at once.
_MERGE_ROWS = 32


class CudaPagedAttention(PagedAttention):
    is_capturable = True

    def __init__(
        self,
        kernels: "CudaKernels",
        heads: Heads,
        norms: HeadNorms | None = None,
        fp8: Fp8Cache | None = None,
    ) -> None:
        super().__init__(kernels, heads, norms, fp8)
        self._group = heads.queries // heads.kv
        self._prefill_tile = kernels.gpu.attention_tile(heads, kernels.dtype, is_decode=False)
        self._decode_tile = kernels.gpu.attention_tile(heads, kernels.dtype, is_decode=True)
        chunks = cdiv(_PROGRAMS_PER_SM * kernels.gpu.sm_count, heads.kv)
        tiling = Tiling(self._prefill_tile.rows // self._group, heads.window, chunks)
        self._plan = kernels.attention_plan(tiling)
        scratch = Scratch(kernels.scratch)
        self._queries = scratch.reserve(
            kernels.max_rows * heads.queries * heads.size, kernels.dtype
        )
        self._partial_rows = 2 * chunks * tiling.prefill_tokens * heads.queries
        self._partial_out = scratch.reserve(self._partial_rows * heads.size, torch.float32)
        self._partial_lse = scratch.reserve(self._partial_rows, torch.float32)

    def __call__(
        self, qkv: Tensor, rotation: Tensor | None, batch: Batch, cache: PagedCache, out: Tensor
    ) -> None:
        heads, plan, padded_size = self._heads, self._plan, padded_head_size(self._heads)
        tile = self._decode_tile if is_decode(batch) else self._prefill_tile
        work, tile_tokens = plan.work_items(batch), plan.tile_tokens(batch)
        queries = self._queries.view(batch.rows, heads.queries * heads.size)
        partial_out = self._partial_out.view(self._partial_rows, heads.size)
        partial_lse = self._partial_lse.view(self._partial_rows, 1)
        pool, tables = cache.pool, cache.tables
        if self._scales is None:
            pool = pool.view(self._dtype)
        scales = self._scales, self._dtype == torch.float8_e4m3fn
        paged = pool, pool.stride(0), tables, *tables.stride()[:2], cache.places, *scales
        query_norm, key_norm, epsilon = self._norms or (None, None, 0)
        attention_kernels.rotate_and_cache[batch.rows, heads.kv](
            qkv,
            qkv.stride(0),
            rotation,
            0 if rotation is None else rotation.stride(0),
            query_norm,
            key_norm,
            float(epsilon),
            batch.slots,
            batch.positions,
            queries,
            *paged,
            heads.kv,
            self._group,
            next_power_of_2(self._group),
            heads.size,
            padded_size,
            num_warps=2,
        )
        attention_kernels.attend[len(work), heads.kv](
            queries,
            work,
            *paged,
            out,
            out.stride(0),
            partial_out,
            partial_lse,
            heads.scale,
            heads.softcap,
            heads.window,
            heads.kv,
            self._group,
            heads.size,
            padded_size,
            tile_tokens,
            tile.rows,
            tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        padded_tokens = next_power_of_2(tile_tokens)
        attention_kernels.merge_chunks[len(plan.merges), heads.queries](
            plan.merges,
            partial_out,
            partial_lse,
            out,
            out.stride(0),
            heads.queries,
            heads.size,
            padded_size,
            tile_tokens,
            padded_tokens,
            max(1, _MERGE_ROWS // padded_tokens),
        )
