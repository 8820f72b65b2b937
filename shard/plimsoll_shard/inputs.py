"""All that a forward pass is told, in one array, so that it reaches the device in one copy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from plimsoll_shard.devices.capture import GraphShape

Integers = NDArray[np.int32]


class Inputs(NamedTuple):
    spans: Tensor
    # The rest have an entry for each row.
    token_ids: Tensor
    slots: Tensor
    positions: Tensor


def pack_inputs(spans: list[int], token_ids: list[int]) -> Integers:
    """`spans` has three numbers for each, as in a plan."""
    if len(spans) == 3 * len(token_ids):  # a decode step, with one row for each span
        return np.array(spans + token_ids + spans[0::3] + spans[1::3], dtype=np.int32)
    slots, starts, lengths = np.array(spans).reshape(-1, 3).T
    first_rows = lengths.cumsum() - lengths
    positions = np.arange(len(token_ids)) + (starts - first_rows).repeat(lengths)
    return np.concatenate((spans, token_ids, slots.repeat(lengths), positions), dtype=np.int32)


def pack_padded_inputs(
    spans: list[int], token_ids: list[int], shape: GraphShape, slot: int
) -> Integers:
    """The rows that are added have position 0 of `slot`.

    In a decode step each is a span. In any other they belong to none, and added spans are empty.
    """
    missing = shape.rows - len(token_ids)
    padded = spans + [slot, 0, int(shape.is_decode)] * (shape.spans - len(spans) // 3)
    if shape.is_decode:
        return pack_inputs(padded, token_ids + [0] * missing)
    by_row = pack_inputs(spans, token_ids)[len(spans) :].reshape(3, -1)
    padding = np.repeat([[0], [slot], [0]], missing, axis=1)
    return np.concatenate((padded, np.hstack((by_row, padding)).ravel()), dtype=np.int32)


def unpack_inputs(packed: Tensor, span_count: int) -> Inputs:
    columns = len(Inputs._fields) - 1
    rows = (packed.shape[0] - 3 * span_count) // columns
    spans, *by_row = packed.split_with_sizes([3 * span_count] + [rows] * columns)
    return Inputs(spans.view(-1, 3), *by_row)
