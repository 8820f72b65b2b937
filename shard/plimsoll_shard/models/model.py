"""What a runner needs of a model."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from plimsoll_shard.kernels.backend import Batch


class Model(Protocol):
    # Whether a step reads nothing back from the device, so that a graph can replay it.
    is_capturable: bool

    @property
    def rotary(self) -> Callable[[Tensor], Tensor]:
        """From positions to a batch's rotation."""

    def __call__(self, token_ids: Tensor, batch: Batch, caches: list[Tensor]) -> Tensor:
        """A row for each token, from which `logits` can be had until the next call."""

    def logits(self, residual: Tensor, out: Tensor) -> None: ...
