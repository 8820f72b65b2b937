"""The buffers that layers declare. They are allocated as the model loads, and never in a step."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from plimsoll_proto.sizes import round_up
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.spec.workspace import Buffer, Element


class Rows:
    """A preallocated buffer. `whole` is all of it, and `tensor` is the current step's rows."""

    def __init__(self, whole: Tensor) -> None:
        self.whole = self.tensor = whole
        self._views: dict[tuple[int, int], Rows] = {}

    def columns(self, start: int, stop: int) -> "Rows":
        """A view that follows the step's rows too. Slicing in a step would prevent its replay."""
        return self._views.setdefault((start, stop), Rows(self.whole[:, start:stop]))

    def split(self, *widths: int) -> list["Rows"]:
        """Views of the first columns, one after another."""
        return [self.columns(*pair) for pair in pairwise(accumulate(widths, initial=0))]

    def use(self, rows: int) -> None:
        self.tensor = self.whole[:rows]
        for view in self._views.values():
            view.use(rows)


class Workspace:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._buffers: dict[Buffer, Rows] = {}
        self._rows = kernels.max_rows

    def get(self, buffer: Buffer) -> Rows:
        if buffer not in self._buffers:
            self._buffers[buffer] = Rows(self._allocate(buffer))
        return self._buffers[buffer]

    def begin_step(self, rows: int) -> None:
        if rows != self._rows:  # slicing costs more than a small kernel does
            self._rows = rows
            for buffer, each in self._buffers.items():
                if buffer.logit_chunks is None:
                    each.use(rows)

    def _allocate(self, buffer: Buffer) -> Tensor:
        kernels = self._kernels
        dtype = {
            Element.ACTIVATION: kernels.activation_dtype,
            Element.OUTPUT: kernels.output_dtype,
            Element.FLOAT32: torch.float32,
            Element.INT32: torch.int32,
        }[buffer.element]
        multiple = kernels.row_multiple if buffer.element is Element.ACTIVATION else 1
        stride = round_up(buffer.width, multiple)
        if buffer.logit_chunks is None:
            return kernels.token_buffer(stride, dtype)[:, : buffer.width]
        rows = buffer.logit_chunks * kernels.logit_rows
        return torch.zeros(rows, stride, dtype=dtype, device=kernels.device)[:, : buffer.width]
