"""What a forward pass is told about a step: whose tokens it has, and where their caches are."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class PagedCache(NamedTuple):
    """One layer's cache. With `table, offset = places[part]`, a part of a slot's block starts at

        pool[tables[table, slot, index], offset]

    Entries of the tables that a step has no need of may name any page, or none. A page may hold any
    bytes, NaN among them, wherever this sequence has not written.

    A state's table has two entries. A span starts from the first block, or from zeros if it starts
    at position 0, and leaves its last state in the second. Usually they are the same block.
    """

    pool: Tensor  # uint8 [pages, page bytes]
    tables: Tensor  # int32 [pages in a block, slots, blocks]
    places: Tensor  # int32 [parts, 2]; attention has one part for each KV head


class ImageTokens(NamedTuple):
    """The rows of a step that take their embeddings from the encoder cache."""

    rows: Tensor  # int64
    cache_rows: Tensor  # int64, for each of those
    # Each row has an embedding, and then what is added after each of the first decoder layers.
    cache: Tensor


class Batch(NamedTuple):
    """A step's inputs and attention metadata. Its tensors are contiguous."""

    rows: int  # one for each token
    # int32 [sequences, 3]: slot, first position, number of rows. In a CUDA graph the last spans may
    # be empty, and the last rows in no span.
    spans: Tensor
    # These three are int32 [rows].
    token_ids: Tensor
    slots: Tensor
    positions: Tensor
    # For each layer that has a cache. It is the same object until the pool is replaced.
    caches: Sequence[PagedCache]
    image_tokens: ImageTokens | None = None  # a step that has any is never a CUDA graph's
    # In every step of a model with multi-axis positions: int32 [at least rows, 3]. Added to a row's
    # position, it gives those for time, height and width.
    rotary_offsets: Tensor | None = None
