"""Copies weights of any packing into panels, on all threads. See csrc/repack.h."""

from torch import Tensor

from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.weights.codes import PackedCodes


def repack(codes: PackedCodes, target: Tensor, row_targets: Tensor, unit_targets: Tensor) -> None:
    """Each row is cut into equal units. One goes to byte `row_targets[r] + unit_targets[u]`."""
    source = codes.data, codes.row_offsets.int(), codes.column_offsets.int()
    addresses = (each.data_ptr() for each in (*source, target, row_targets, unit_targets))
    per_unit = len(codes.column_offsets) // len(unit_targets)
    _kernels.repack(*addresses, len(row_targets), len(unit_targets), codes.bits, per_unit)
