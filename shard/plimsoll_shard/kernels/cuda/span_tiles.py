"""Cuts a step's spans into tiles of consecutive tokens, on the GPU and once for all layers.

The table has a row of int32 for each tile, and a span's tiles follow each other. A row whose count
of tokens is not positive is unused.

    slot, first row, first position, count of tokens, the span's tokens before it, the span's length
"""

import torch
import triton
import triton.language as tl

from plimsoll_shard.kernels.batch import Batch

TILE_FIELDS = tl.constexpr(6)
_LANES = tl.constexpr(256)


def is_decode(batch: Batch) -> bool:
    return batch.rows == len(batch.spans)


class SpanTiles:
    def __init__(self, prefill_tokens: int, max_rows: int, device: torch.device) -> None:
        """A tile has up to `prefill_tokens`, unless every span of the step has one token."""
        self._prefill_tokens = prefill_tokens
        self.table = torch.zeros(max_rows, TILE_FIELDS.value, dtype=torch.int32, device=device)

    def compute(self, batch: Batch) -> None:
        _tile_spans[len(batch.spans),](
            batch.spans, self.table, self.count(batch), self.tokens(batch)
        )

    def tokens(self, batch: Batch) -> int:
        return 1 if is_decode(batch) else self._prefill_tokens

    def count(self, batch: Batch) -> int:
        """An upper bound, whatever the spans' lengths are."""
        spans = len(batch.spans)
        return spans + (batch.rows - spans) // self.tokens(batch)


@triton.jit(do_not_specialize=["spans", "tile_count"])
def _tile_spans(
    spans: tl.tensor, tiles: tl.tensor, tile_count: tl.tensor, tile_tokens: tl.constexpr
) -> None:
    """Cut one span into tiles.

    Counting the rows after the first of every span, each multiple of `tile_tokens` gives its span
    one more entry in the table. That is never too few, and needs no sum of earlier spans' tiles.
    The last span also marks the rest of the table as unused.
    """
    span = tl.program_id(0)
    slot, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1)
    length = tl.load(spans + 3 * span + 2)
    lanes = tl.arange(0, _LANES)
    first_row, spans_before = 0, 0
    for at in range(0, span, _LANES):
        lengths = tl.load(spans + 3 * (at + lanes) + 2, mask=at + lanes < span, other=0)
        first_row += tl.sum(lengths)
        spans_before += tl.sum(tl.minimum(lengths, 1))

    first_tile = spans_before + (first_row - spans_before) // tile_tokens
    stop = spans_before + 1 + (first_row - spans_before + length - 1) // tile_tokens
    count = tl.where(length > 0, stop - first_tile, 0)
    if span == tl.num_programs(0) - 1:
        count = tile_count - first_tile
    for at in range(0, count, _LANES):
        tile, inside = tiles + TILE_FIELDS * (first_tile + at + lanes), at + lanes < count
        skipped = (at + lanes) * tile_tokens
        tl.store(tile, slot, mask=inside)
        tl.store(tile + 1, first_row + skipped, mask=inside)
        tl.store(tile + 2, start + skipped, mask=inside)
        tl.store(tile + 3, tl.minimum(length - skipped, tile_tokens), mask=inside)
        tl.store(tile + 4, skipped, mask=inside)
        tl.store(tile + 5, length, mask=inside)
