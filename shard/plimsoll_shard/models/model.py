"""What a runner needs of a model."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.layers.lora import Adapters
from plimsoll_shard.models.skipping import SkippedTime


class Model(Protocol):
    # Whether a step reads nothing back from the device, so that a CUDA graph can replay it.
    is_capturable: bool
    adapters: Adapters | None

    def __call__(self, batch: Batch) -> Tensor:
        """The hidden state of each token. It stays valid until the next call."""

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Write the logits of at most `logit_rows` hidden states to `out`."""

    def skip_repeats(self, skipped: SkippedTime) -> AbstractContextManager[None]:
        """For warmup: steps may leave out work that takes no more memory than what they have done.

        Their results are then meaningless, but finite. Every rank has to call this.
        """
