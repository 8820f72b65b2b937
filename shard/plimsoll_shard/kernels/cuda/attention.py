"""Paged attention in three launches: rotate and cache, attend, and merge the KV chunks."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from plimsoll_shard.kernels.attention import Fp8Cache, HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.cuda import attention_kernels
from plimsoll_shard.kernels.cuda.attention_plan import Tiling
from plimsoll_shard.kernels.cuda.elementwise import strided
from plimsoll_shard.kernels.cuda.launching import early_launch
from plimsoll_shard.kernels.cuda.paging import paged
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.cuda.span_tiles import is_decode
from plimsoll_shard.kernels.cuda.tiles import pad_for_dot

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels

# Contexts are split into enough KV chunks for each SM to get this many programs.
_PROGRAMS_PER_SM = 3
# How many rows of partial results the merge loads at once.
_MERGE_ROWS = 32
# A program rotates as many query heads as have this many elements.
_ROTATED_ELEMENTS = 2048


class CudaPagedAttention(PagedAttention):
    is_capturable = True

    def __init__(
        self,
        kernels: "CudaKernels",
        heads: Heads,
        norms: HeadNorms | None = None,
        fp8: Fp8Cache | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        super().__init__(kernels, heads, norms, fp8, sinks)
        self._group = heads.queries // heads.kv
        self._prefill_tile = kernels.gpu.attention_tile(heads, kernels.dtype, is_decode=False)
        self._decode_tile = kernels.gpu.attention_tile(heads, kernels.dtype, is_decode=True)
        # A group that has more heads than a tile has rows is split over several programs.
        head_tiles = cdiv(self._group, self._prefill_tile.rows)
        self._tile_heads, self._programs = cdiv(self._group, head_tiles), heads.kv * head_tiles
        chunks = cdiv(_PROGRAMS_PER_SM * kernels.gpu.sm_count, self._programs)
        tiling = Tiling(self._prefill_tile.rows // self._tile_heads, heads.window, chunks)
        self._plan = kernels.attention_plan(tiling)
        scratch = Scratch(kernels.scratch)
        self._queries = scratch.reserve(
            kernels.max_rows * heads.queries * heads.size, kernels.dtype
        )
        self._partial_rows = 2 * chunks * tiling.prefill_tokens * heads.queries
        self._partial_out = scratch.reserve(self._partial_rows * heads.value_size, torch.float32)
        self._partial_lse = scratch.reserve(self._partial_rows, torch.float32)

    def __call__(
        self, qkv: Tensor, rotation: Tensor | None, batch: Batch, cache: PagedCache, out: Tensor
    ) -> None:
        heads, plan, padded_size = self._heads, self._plan, pad_for_dot(self._heads.value_size)
        work, tile_tokens = plan.work_items(batch), plan.tiles.tokens(batch)
        queries = self._queries.view(batch.rows, heads.queries * heads.size)
        partial_out = self._partial_out.view(self._partial_rows, heads.value_size)
        partial_lse = self._partial_lse.view(self._partial_rows, 1)
        pool = paged(cache, self._dtype if self._scales is None else torch.uint8)
        cached = *pool, self._scales, self._dtype == torch.float8_e4m3fn
        query_norm, key_norm, epsilon, normalises_values = self._norms or (None, None, None, False)
        rotated_heads = min(next_power_of_2(self._group), cdiv(_ROTATED_ELEMENTS, padded_size))
        attention_kernels.rotate_and_cache[batch.rows, heads.kv, cdiv(self._group, rotated_heads)](
            *strided(qkv),
            *strided(rotation),
            query_norm,
            key_norm,
            epsilon,
            epsilon if normalises_values else None,
            batch.slots,
            batch.positions,
            queries,
            *cached,
            heads.kv,
            self._group,
            rotated_heads,
            heads.size,
            0 if rotation is None else rotation.shape[1] // 2,
            heads.kv_projections,
            heads.latent_size > 0,
            *(heads.query_scaling or (0, 0)),
            num_warps=2,
            **early_launch(),
        )
        # A prefill's tile would waste most of its arithmetic on a decode or a few drafted tokens.
        few = self._decode_tile.rows // self._tile_heads if len(batch.spans) > 1 else 0
        launches = [(self._prefill_tile, few + 1, tile_tokens), (self._decode_tile, 1, few)]
        for tile, least, most in [(self._decode_tile, 1, 1)] if is_decode(batch) else launches:
            if least > most:
                continue
            attention_kernels.attend[len(work) * self._programs,](
                queries,
                work,
                least,
                most,
                tile_tokens,
                *cached,
                *strided(out),
                partial_out,
                partial_lse,
                self._sinks,
                heads.scale,
                heads.softcap,
                heads.window,
                heads.kv,
                self._group,
                heads.size,
                heads.latent_size > 0,
                heads.value_size,
                padded_size,
                self._tile_heads,
                tile.rows,
                tile.columns,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **early_launch(),
            )
        padded_tokens = next_power_of_2(tile_tokens)
        attention_kernels.merge_chunks[len(plan.merges), heads.queries](
            plan.merges,
            partial_out,
            partial_lse,
            *strided(out),
            heads.queries,
            heads.value_size,
            padded_size,
            tile_tokens,
            padded_tokens,
            max(1, _MERGE_ROWS // padded_tokens),
            num_warps=4 if padded_size <= 256 else 8,
            **early_launch(),
        )
