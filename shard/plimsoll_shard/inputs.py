"""All that a forward pass is told, in one array, so that it reaches the device in one copy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int32]


class Inputs(NamedTuple):
    spans: Tensor
    # The rest have an entry for each row.
    token_ids: Tensor
    slots: Tensor
    positions: Tensor


def pack_inputs(spans: Integers, token_ids: Integers) -> Integers:
    slots, starts, lengths = spans.T
    first_rows = lengths.cumsum() - lengths
    positions = np.arange(len(token_ids)) + (starts - first_rows).repeat(lengths)
    by_row = token_ids, slots.repeat(lengths), positions
    return np.concatenate((spans.ravel(), *by_row), dtype=np.int32)


def unpack_inputs(packed: Tensor, span_count: int) -> Inputs:
    columns = len(Inputs._fields) - 1
    rows = (packed.shape[0] - 3 * span_count) // columns
    spans, *by_row = packed.split_with_sizes([3 * span_count] + [rows] * columns)
    return Inputs(spans.view(-1, 3), *by_row)
