"""Divides a step's attention into jobs of about equal cost, once for all layers.

The tables are made on the GPU, and their lengths follow from the numbers of rows and spans alone.
So a graph can hold them, and one long context among many short ones still has the whole card.

A tile is a slot, a first row, a first position and a count of tokens. A job is a tile, the keys
from a start to a stop, and the part that it writes, or -1 if it has all of the tile's keys. A join
is a first row, a count of tokens and a count of parts, which begin at twice its index. Entries
whose count of tokens is not positive are unused.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard import config
from plimsoll_shard.kernels.backend import Batch
from plimsoll_shard.kernels.cuda.workspace import Buffer, Workspace

_TILE_FIELDS, JOB_FIELDS, JOIN_FIELDS = tl.constexpr(4), tl.constexpr(8), tl.constexpr(4)
_BLOCK_TOKENS = tl.constexpr(config.BLOCK_TOKENS)
_PIECE = tl.constexpr(256)
# A job's keys are a multiple of this many, but for a tile's last.
_LEAST_SHARE = 128


class Division(NamedTuple):
    tile_tokens: int
    window: int
    # A tile is split only if it has more than this part of all keys.
    shares: int


class Layout(NamedTuple):
    row_places: Tensor  # where in the cache each row goes
    jobs: Tensor
    joins: Tensor


class Layouts:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._row_places = workspace.buffer("row places", workspace.max_rows, torch.int32)
        self._tiles = workspace.buffer(
            "tiles", _TILE_FIELDS.value * workspace.max_rows, torch.int32
        )
        self._tables: dict[Division, Buffer] = {}
        self._latest: dict[Division, tuple[Batch, Layout]] = {}

    def reserve(self, division: Division) -> None:
        elements = JOB_FIELDS.value * (self._workspace.max_rows + 2 * division.shares)
        self._tables[division] = self._workspace.buffer(str(division), elements, torch.int32)

    def of(self, batch: Batch, division: Division) -> Layout:
        if (latest := self._latest.get(division)) and latest[0] is batch:
            return latest[1]
        rows, spans, (tile_tokens, window, shares) = (
            len(batch.positions),
            len(batch.spans),
            division,
        )
        tile_count = spans + (rows - spans) // tile_tokens
        tiles = self._tiles.take(tile_count, _TILE_FIELDS.value)
        entries = self._tables[division].take(shares + tile_count + shares, JOB_FIELDS.value)
        layout = Layout(self._row_places.take(rows, 1), entries[shares:], entries[:shares])
        tables = batch.block_tables
        _cut[spans,](batch.spans, tables, tables.stride(0), layout.row_places, tiles, tile_tokens)
        _divide[tile_count,](tiles, layout.jobs, layout.joins, window, shares, _LEAST_SHARE)
        self._latest[division] = batch, layout
        return layout

    def forget(self) -> None:
        """A batch that was made during a capture keeps the graphs' memory alive."""
        self._latest.clear()


@triton.jit(do_not_specialize=["spans"])
def _cut(
    spans: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    row_places: tl.tensor,
    tiles: tl.tensor,
    tile_tokens: tl.constexpr,
) -> None:
    """For one span, write where its rows go in the cache, and cut it into tiles.

    It has one entry, and one more for each multiple of `tile_tokens` that its further rows pass.
    """
    span = tl.program_id(0)
    slot, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1)
    length = tl.load(spans + 3 * span + 2)
    lanes = tl.arange(0, _PIECE)
    first_row = 0
    for at in range(0, span, _PIECE):
        first_row += tl.sum(tl.load(spans + 3 * (at + lanes) + 2, mask=at + lanes < span, other=0))

    table = block_tables + slot.to(tl.int64) * table_width
    for at in range(0, length, _PIECE):
        positions, inside = start + at + lanes, at + lanes < length
        blocks = tl.load(table + positions // _BLOCK_TOKENS, mask=inside, other=0)
        places = blocks * _BLOCK_TOKENS + positions % _BLOCK_TOKENS
        tl.store(row_places + first_row + at + lanes, places, mask=inside)

    extra_before = (first_row - span) // tile_tokens
    count = 1 + (first_row - span + length - 1) // tile_tokens - extra_before
    for at in range(0, count, _PIECE):
        tile, inside = tiles + _TILE_FIELDS * (span + extra_before + at + lanes), at + lanes < count
        skipped = (at + lanes) * tile_tokens
        tl.store(tile, slot, mask=inside)
        tl.store(tile + 1, first_row + skipped, mask=inside)
        tl.store(tile + 2, start + skipped, mask=inside)
        tl.store(tile + 3, tl.minimum(length - skipped, tile_tokens), mask=inside)


@triton.jit
def _keys(tile: tl.tensor, exists: tl.tensor, window: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first key that a tile sees, and how many it does."""
    position, count = tl.load(tile + 2, exists, 0), tl.load(tile + 3, exists, 0)
    start = tl.maximum(position + 1 - window, 0) if window else position * 0
    return start, tl.where(count > 0, position + count - start, 0).to(tl.int64)


@triton.jit
def _divide(
    tiles: tl.tensor,
    jobs: tl.tensor,
    joins: tl.tensor,
    window: tl.constexpr,
    shares: tl.constexpr,
    least_share: tl.constexpr,
) -> None:
    """For one tile. It has one job, and a job and a join for each share's end that it passes."""
    index, tile_count, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, _PIECE)
    earlier, every = tl.zeros((_PIECE,), tl.int64), tl.zeros((_PIECE,), tl.int64)
    for at in range(0, tile_count, _PIECE):
        _, counts = _keys(tiles + (at + lanes) * _TILE_FIELDS, at + lanes < tile_count, window)
        earlier += tl.where(at + lanes < index, counts, 0)
        every += counts
    before, share = tl.sum(earlier), tl.cdiv(tl.sum(every), shares * least_share) * least_share

    tile = tiles + index * _TILE_FIELDS
    start, keys = _keys(tile, index < tile_count, window)
    first, pieces = before // share, tl.cdiv(keys, share)
    passed = tl.where(index == tile_count - 1, shares, (before + keys) // share) - first
    for at in range(0, passed.to(tl.int32) + 1, _PIECE):
        piece = at + lanes
        job, is_job = jobs + (index + first + piece) * JOB_FIELDS, piece <= passed
        for field in tl.static_range(3):
            tl.store(job + field, tl.load(tile + field), mask=is_job)
        tl.store(job + 3, tl.where(piece < pieces, tl.load(tile + 3), 0), mask=is_job)
        tl.store(job + 4, start + piece * share, mask=is_job)
        tl.store(job + 5, start + tl.minimum((piece + 1) * share, keys), mask=is_job)
        tl.store(job + 6, tl.where(pieces > 1, 2 * first + piece, -1), mask=is_job)

        join, is_join = joins + (first + piece) * JOIN_FIELDS, piece < passed
        tl.store(join, tl.load(tile + 1), mask=is_join)
        tl.store(join + 1, tl.where((piece == 0) & (pieces > 1), tl.load(tile + 3), 0), is_join)
        tl.store(join + 2, pieces, mask=is_join)
