"""What it means for a device to capture a CUDA graph, and the batch sizes that get one."""

from collections.abc import Callable, Iterable

from torch import Tensor

# Does the same work on the same addresses at each call, and returns the same tensor.
Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]

# Padding costs little while a step is bound by reading the weights.
_USUAL_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)


def choose_sizes(wanted: Iterable[int] | None, batch_size: int) -> list[int]:
    """A size that no batch can reach becomes that of the widest batch."""
    return sorted({min(size, batch_size) for size in (_USUAL_SIZES if wanted is None else wanted)})
