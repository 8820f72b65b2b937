"""Which quantization group each column of a checkpoint's matrix is in."""

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.spec.quantization import QuantizedFormat
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.matrix import MatrixSlice, as_slice


def count_groups(quantized: QuantizedFormat, inputs: int) -> int:
    return ceil_div(inputs, quantized.group_size or inputs)


def read_groups(
    checkpoint: Checkpoint, g_idx: str, quantized: QuantizedFormat, part: MatrixSlice
) -> tuple[Tensor, Tensor]:
    """The groups that the slice has columns of, and the index among those of each column's group.

    `g_idx` names the tensor that gives each column's group, if they are not in order.
    """
    inputs = part.full_shape[1]
    count, groups = count_groups(quantized, inputs), torch.arange(inputs)
    groups //= quantized.group_size or inputs
    if (quantized.is_reordered and count > 1) or g_idx in checkpoint:
        groups = checkpoint.get(g_idx, (inputs,), ("I32", "I64"))[...].long()
        if groups.min() < 0 or groups.max() >= count:
            raise StartError(f"{g_idx} names a group that has no scale.")
    own, indexes = groups[as_slice(part.columns)].unique(return_inverse=True)
    return own, indexes
