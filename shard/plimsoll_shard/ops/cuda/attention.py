"""Launches the attention kernels. Their grids follow from the numbers of rows and spans alone."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from plimsoll_shard.ops.backend import Batch, HeadNorms, Heads
from plimsoll_shard.ops.cuda import attention_kernels as kernels
from plimsoll_shard.ops.cuda.tiles import padded
from plimsoll_shard.ops.cuda.workspace import Workspace

# A step with few tiles splits each context, so as to give every processor this many programs.
_PROGRAMS_PER_PROCESSOR = 4
_MOST_SPLITS = 64
_MOST_SPLIT_ROWS = 1024


class _Layout(NamedTuple):
    row_places: Tensor
    tiles: Tensor


class Layouts:
    """Works out a step's layout once, for all layers."""

    def __init__(self, workspace: Workspace) -> None:
        self._row_places = workspace.buffer("row places", workspace.max_rows, torch.int32)
        self._tiles = workspace.buffer("tiles", 4 * workspace.max_rows, torch.int32)
        self._latest: tuple[Batch, int, _Layout] | None = None

    def of(self, batch: Batch, tile_tokens: int) -> _Layout:
        if self._latest and self._latest[0] is batch and self._latest[1] == tile_tokens:
            return self._latest[2]
        rows, spans = len(batch.positions), len(batch.spans)
        tiles = self._tiles.take(spans + (rows - spans) // tile_tokens, 4)
        layout = _Layout(self._row_places.take(rows, 1), tiles)
        tables = batch.block_tables
        kernels.lay_out[spans,](batch.spans, tables, tables.stride(0), *layout, tile_tokens)
        self._latest = batch, tile_tokens, layout
        return layout

    def forget(self) -> None:
        """A batch that was made during a capture keeps the graphs' memory alive."""
        self._latest = None


class PagedAttention:
    def __init__(
        self, workspace: Workspace, layouts: Layouts, heads: Heads, norms: HeadNorms | None
    ) -> None:
        self._heads, self._layouts = heads, layouts
        self._programs = _PROGRAMS_PER_PROCESSOR * workspace.gpu.processors
        self._tiles = {
            is_decode: workspace.gpu.attention_tile(heads, workspace.dtype, is_decode)
            for is_decode in (False, True)
        }
        self._norms: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
        if norms is not None:
            query, key = (weight.to(workspace.device) for weight in (norms.query, norms.key))
            self._norms = query, key, float(norms.epsilon)
        width = heads.queries * heads.size
        self._queries = workspace.buffer("queries", workspace.max_rows * width)
        self._out = workspace.buffer("attention", workspace.max_rows * width)
        self._parts = workspace.buffer("parts", _MOST_SPLIT_ROWS * width, torch.float32)
        self._weights = workspace.buffer("weights", _MOST_SPLIT_ROWS * heads.queries, torch.float32)

    def __call__(self, qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        heads, rows, block_count = self._heads, len(qkv), cache.shape[1]
        group, side, width = (
            heads.queries // heads.kv,
            padded(heads.size),
            heads.queries * heads.size,
        )
        tile = self._tiles[rows == len(batch.spans)]
        row_places, tiles = self._layouts.of(batch, tile.rows // group)
        queries, out = self._queries.take(rows, width), self._out.take(rows, width)
        kernels.rotate_and_cache[rows, heads.kv](
            qkv.contiguous(),
            batch.rotation.contiguous(),
            row_places,
            *self._norms,
            queries,
            cache,
            block_count,
            heads.kv,
            group,
            next_power_of_2(group),
            heads.size,
            side,
            num_warps=2,
        )
        wanted = self._programs // (len(tiles) * heads.kv)
        splits = max(1, min(wanted, _MOST_SPLITS, _MOST_SPLIT_ROWS // rows))
        parts = self._parts.take(_MOST_SPLIT_ROWS, width)
        weights = self._weights.take(_MOST_SPLIT_ROWS, heads.queries)
        kernels.attend[len(tiles), heads.kv, splits](
            queries,
            tiles,
            batch.block_tables,
            batch.block_tables.stride(0),
            cache,
            block_count,
            out,
            parts,
            weights,
            heads.scale,
            heads.softcap,
            heads.window,
            heads.kv,
            group,
            heads.size,
            side,
            tile.rows,
            tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if splits > 1:
            grid = (rows * heads.queries,)
            kernels.merge[grid](parts, weights, splits, out, _MOST_SPLITS, heads.size, side)
        return out
