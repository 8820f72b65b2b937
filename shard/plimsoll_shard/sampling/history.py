"""The token history of each slot, which the penalties read.

It is kept apart from the KV cache, since a sliding window gives back the blocks that it has passed.
"""

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.devices.transfer import Transfer


class TokenHistory:
    """Only the rows of sequences with a penalty are kept up to date.

    Beyond a sequence's length, its row holds rejected drafts or an earlier sequence's tokens.
    """

    def __init__(self, transfer: Transfer, device: torch.device) -> None:
        self._upload = transfer.upload
        self.tokens = torch.zeros(0, 0, dtype=torch.int32, device=device)

    def resize(self, slots: int, context: int) -> None:
        self.tokens = self.tokens.new_zeros(slots, context)

    def start_slot(self, start: pb.SlotStart) -> None:
        """The router sends these, since a cached prefix never goes through a forward pass."""
        if history := start.token_history:
            tokens = np.frombuffer(bytearray(history), np.int32)
            self.tokens[start.slot, : len(tokens)] = self._upload(tokens)

    def record(self, slots: Tensor, positions: Tensor, token_ids: Tensor) -> None:
        """The input of a forward pass. A CUDA graph can capture this."""
        self.tokens[slots, positions] = token_ids

    def read(self, slots: Tensor, length: int) -> Tensor:
        return self.tokens[slots, :length]
