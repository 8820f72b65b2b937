"""Where each scale, zero point and code lies in a quantized panel. See csrc/kernels.h."""

import torch
from torch import Tensor

from plimsoll_shard.kernels.cpu._kernels import GROUP_ALIGNMENT, PANEL
from plimsoll_shard.kernels.cpu.repack import repack
from plimsoll_shard.spec.quantization import Code
from plimsoll_shard.weights.codes import PackedCodes, as_integers
from plimsoll_shard.weights.matrix import QuantizedMatrix, QuantizedRows

# The inputs that a unit holds, from its lowest bits up.
_WORD_OF_NIBBLES = [0, 2, 4, 6, 1, 3, 5, 7]
_UNITS = {
    Code.INT4: _WORD_OF_NIBBLES,
    Code.FP4: _WORD_OF_NIBBLES,
    Code.INT8: [0, 2, 1, 3],
    Code.FP8: [0, 1],
}


class QuantizedPanel:
    def __init__(self, matrix: QuantizedMatrix) -> None:
        layout, unit = matrix.layout, _UNITS[matrix.layout.code]
        order, run_groups = matrix.sort_and_pad_groups(GROUP_ALIGNMENT)
        self.k, self.group_sizes = len(order), (run_groups.bincount() * GROUP_ALIGNMENT).int()
        self.permutation = None if order.equal(torch.arange(matrix.columns)) else order.int()
        # Padding meets inputs of zero, so any column's code will do for it.
        self._columns = order.clamp(min=0).view(-1, len(unit))[:, unit].flatten()

        scale_bytes, input_bytes = (
            PANEL * layout.scale_dtype.itemsize,
            PANEL * layout.code.bits // 8,
        )
        header_bytes = scale_bytes + PANEL * layout.has_zero_points
        group_bytes = header_bytes + self.group_sizes.long() * input_bytes
        self.bytes = int(group_bytes.sum())
        # In bytes from the start of the panel, for its first column.
        self._scales = group_bytes.cumsum(0) - group_bytes
        self._zero_points = self._scales + scale_bytes
        headers = (run_groups + 1).repeat_interleave(GROUP_ALIGNMENT // len(unit))
        self._units = headers * header_bytes + torch.arange(0, self.k, len(unit)) * input_bytes

    def write(self, rows: QuantizedRows, panels: Tensor, numbers: Tensor, columns: Tensor) -> None:
        """Each row goes to one column of one panel."""

        def copy(codes: PackedCodes, targets: Tensor) -> None:
            unit_bytes = len(codes.column_offsets) // len(targets) * codes.bits // 8
            repack(codes, panels, numbers * self.bytes + columns * unit_bytes, targets)

        copy(rows.codes.select(columns=self._columns), self._units)
        copy(PackedCodes.of_rows(as_integers(rows.scales)), self._scales)
        if rows.zero_points is not None:
            copy(PackedCodes.of_rows(rows.zero_points), self._zero_points)
