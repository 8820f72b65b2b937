"""What a runner needs of a model."""

from typing import Protocol

from torch import Tensor

from plimsoll_shard.kernels.batch import Batch


class Model(Protocol):
    # Whether a step reads nothing back from the device, so that a CUDA graph can replay it.
    is_capturable: bool

    def __call__(self, batch: Batch) -> Tensor:
        """The hidden state of each token. It stays valid until the next call."""

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Write the logits of at most LOGIT_ROWS hidden states to `out`."""
