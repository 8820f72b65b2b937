"""Divides a step's attention into work items of about equal cost, once for all layers.

As in FlashInfer's `plan`, each span's queries are cut into tiles, and a tile that sees many keys is
split into KV chunks, whose partial results are merged afterwards. So one long context among many
short ones still has the whole card. Here the GPU makes the tables, and their lengths follow from
the numbers of rows and spans alone, so that a CUDA graph can hold the planning too.

Each table has rows of int32. A row whose count of tokens is not positive is unused.

    work item  slot, first row, first position, count of tokens, first key, end of the keys,
               index of its partial result or -1
    merge      first row, count of tokens, count of partial results (from twice the merge's index)
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.cuda.span_tiles import TILE_FIELDS, SpanTiles

WORK_FIELDS, MERGE_FIELDS = tl.constexpr(8), tl.constexpr(4)
_LANES = tl.constexpr(256)
# The size of a KV chunk is a multiple of this many keys.
_MIN_CHUNK = 128


class Tiling(NamedTuple):
    prefill_tokens: int  # in a tile, unless every span of the step has one token
    window: int
    # A KV chunk is this fraction of all the keys that the step's tiles see, rounded up.
    chunks: int


class AttentionPlan:
    def __init__(self, tiling: Tiling, max_rows: int, device: torch.device) -> None:
        self._tiling, self.tiles = tiling, SpanTiles(tiling.prefill_tokens, max_rows, device)
        self._work, self.merges = (
            torch.zeros(rows, fields.value, dtype=torch.int32, device=device)
            for rows, fields in (
                (max_rows + tiling.chunks, WORK_FIELDS),
                (tiling.chunks, MERGE_FIELDS),
            )
        )

    def compute(self, batch: Batch) -> None:
        _, window, chunks = self._tiling
        self.tiles.compute(batch)
        _split_kv[self.tiles.count(batch),](
            self.tiles.table, self._work, self.merges, window, chunks, _MIN_CHUNK
        )

    def work_items(self, batch: Batch) -> Tensor:
        return self._work[: self.tiles.count(batch) + self._tiling.chunks]


@triton.jit
def _keys(tile: tl.tensor, exists: tl.tensor, window: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first key that a tile sees, and how many it sees."""
    position, count = tl.load(tile + 2, exists, 0), tl.load(tile + 3, exists, 0)
    start = tl.maximum(position + 1 - window, 0) if window else position * 0
    return start, tl.where(count > 0, position + count - start, 0).to(tl.int64)


@triton.jit
def _split_kv(
    tiles: tl.tensor,
    work: tl.tensor,
    merges: tl.tensor,
    window: tl.constexpr,
    chunks: tl.constexpr,
    min_chunk: tl.constexpr,
) -> None:
    """Split one tile's keys into chunks.

    Counting the keys of all tiles end to end, each multiple of the chunk size gives its tile one
    more work item and a merge. The last tile also fills the rest of both tables, as unused.
    """
    index, tile_count, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, _LANES)
    earlier, every = tl.zeros((_LANES,), tl.int64), tl.zeros((_LANES,), tl.int64)
    for at in range(0, tile_count, _LANES):
        _, counts = _keys(tiles + (at + lanes) * TILE_FIELDS, at + lanes < tile_count, window)
        earlier += tl.where(at + lanes < index, counts, 0)
        every += counts
    before = tl.sum(earlier)
    chunk_size = tl.maximum(tl.cdiv(tl.sum(every), chunks * min_chunk), 1) * min_chunk

    tile = tiles + index * TILE_FIELDS
    start, keys = _keys(tile, index < tile_count, window)
    first, splits = before // chunk_size, tl.cdiv(keys, chunk_size)
    extra = tl.where(index == tile_count - 1, chunks, (before + keys) // chunk_size) - first
    for at in range(0, extra.to(tl.int32) + 1, _LANES):
        split = at + lanes
        item, is_item = work + (index + first + split) * WORK_FIELDS, split <= extra
        for field in tl.static_range(3):
            tl.store(item + field, tl.load(tile + field), mask=is_item)
        tl.store(item + 3, tl.where(split < splits, tl.load(tile + 3), 0), mask=is_item)
        tl.store(item + 4, start + split * chunk_size, mask=is_item)
        tl.store(item + 5, start + tl.minimum((split + 1) * chunk_size, keys), mask=is_item)
        tl.store(item + 6, tl.where(splits > 1, 2 * first + split, -1), mask=is_item)

        merge, is_merge = merges + (first + split) * MERGE_FIELDS, split < extra
        tl.store(merge, tl.load(tile + 1), mask=is_merge)
        tl.store(merge + 1, tl.where((split == 0) & (splits > 1), tl.load(tile + 3), 0), is_merge)
        tl.store(merge + 2, splits, mask=is_merge)
