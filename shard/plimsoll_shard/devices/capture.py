"""What it means for a device to capture a CUDA graph, and the steps that get one."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

# Does the same work on the same addresses at each call, and returns the same tensor.
Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]

# Padding costs little while a step is bound by reading the weights.
_SMALL_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)
# Launching the kernels of 48 layers of experts takes the host twice as long as an H100 needs for
# 2,048 rows. So these go up to the default step.
_MIXED_ROWS = (4, 8, 16, 32, *range(64, 1024, 64), *range(1024, 2049, 128))
# No mixed graph holds a decode step, so a batch that is wider than the default needs its own.
_USUAL_SIZES = (*_SMALL_SIZES, *(rows for rows in _MIXED_ROWS if rows > _SMALL_SIZES[-1]))


class GraphShape(NamedTuple):
    rows: int
    spans: int

    @property
    def is_decode(self) -> bool:
        return self.rows == self.spans

    def holds(self, step: "GraphShape") -> bool:
        fits = step.rows <= self.rows and step.spans <= self.spans
        return fits and step.is_decode == self.is_decode


def choose_shapes(
    wanted: Iterable[int] | None, batch_size: int, step_tokens: int
) -> list[GraphShape]:
    """Those of decode steps, and then of mixed ones, each from the smallest.

    `wanted` has the decode batches. A size that no step can reach becomes that of the largest step.
    """
    sizes = {min(size, batch_size) for size in (_USUAL_SIZES if wanted is None else wanted)}
    mixed = {min(rows, step_tokens) for rows in _MIXED_ROWS if sizes} - {1}
    return [GraphShape(size, size) for size in sorted(sizes)] + [
        GraphShape(rows, min(rows - 1, batch_size)) for rows in sorted(mixed)
    ]
