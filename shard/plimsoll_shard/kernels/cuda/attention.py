"""Launches the attention kernels."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from plimsoll_shard.kernels.backend import Batch, HeadNorms, Heads
from plimsoll_shard.kernels.cuda import attention_kernels as kernels
from plimsoll_shard.kernels.cuda.layout import Division, Layouts
from plimsoll_shard.kernels.cuda.tiles import Tile, padded
from plimsoll_shard.kernels.cuda.workspace import Workspace

# Contexts are split until no program has more than its share, if each processor had this many.
_PROGRAMS_PER_PROCESSOR = 3
_MERGED_LINES = 32


class PagedAttention:
    def __init__(
        self, workspace: Workspace, layouts: Layouts, heads: Heads, norms: HeadNorms | None
    ) -> None:
        self._heads, self._layouts = heads, layouts
        self._group = heads.queries // heads.kv
        shares = cdiv(_PROGRAMS_PER_PROCESSOR * workspace.gpu.processors, heads.kv)
        self._tilings: dict[bool, tuple[Tile, Division]] = {}
        for is_decode in False, True:
            tile = workspace.gpu.attention_tile(heads, workspace.dtype, is_decode)
            division = Division(1 if is_decode else tile.rows // self._group, heads.window, shares)
            self._tilings[is_decode] = tile, division
            layouts.reserve(division)
        self._norms: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
        if norms is not None:
            query, key = (weight.to(workspace.device) for weight in (norms.query, norms.key))
            self._norms = query, key, float(norms.epsilon)
        width = heads.queries * heads.size
        self._queries = workspace.buffer("queries", workspace.max_rows * width)
        self._out = workspace.buffer("attention", workspace.max_rows * width)
        self._lines = 2 * shares * self._tilings[False][1].tile_tokens * heads.queries
        self._parts = workspace.buffer("parts", self._lines * heads.size, torch.float32)
        self._weights = workspace.buffer("part weights", self._lines, torch.float32)

    def __call__(self, qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        heads, rows, block_count = self._heads, len(qkv), cache.shape[1]
        side, width = padded(heads.size), heads.queries * heads.size
        tile, division = self._tilings[rows == len(batch.spans)]
        row_places, jobs, joins = self._layouts.of(batch, division)
        queries, out = self._queries.take(rows, width), self._out.take(rows, width)
        parts = self._parts.take(self._lines, heads.size), self._weights.take(self._lines, 1)
        kernels.rotate_and_cache[rows, heads.kv](
            qkv.contiguous(),
            batch.rotation.contiguous(),
            row_places,
            *self._norms,
            queries,
            cache,
            block_count,
            heads.kv,
            self._group,
            next_power_of_2(self._group),
            heads.size,
            side,
            num_warps=2,
        )
        kernels.attend[len(jobs), heads.kv](
            queries,
            jobs,
            batch.block_tables,
            batch.block_tables.stride(0),
            cache,
            block_count,
            out,
            *parts,
            heads.scale,
            heads.softcap,
            heads.window,
            heads.kv,
            self._group,
            heads.size,
            side,
            division.tile_tokens,
            tile.rows,
            tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        token_side = next_power_of_2(division.tile_tokens)
        kernels.merge[len(joins), heads.queries](
            joins,
            *parts,
            out,
            heads.queries,
            heads.size,
            side,
            division.tile_tokens,
            token_side,
            max(1, _MERGED_LINES // token_side),
        )
        return out
