"""Blocks of keys and values. The router says what goes where."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from plimsoll_shard.config import BLOCK_TOKENS


@dataclass(frozen=True)
class BlockShape:
    layers: int
    kv_heads: int
    elements: int  # of one head in one layer
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return self.layers * self.kv_heads * self.elements * self.dtype.itemsize + 4 * BLOCK_TOKENS


class Pool:
    """Keeps each token's id beside its keys and values.

    Penalties read a sequence's past from there, so it is shared, swapped and bounded with the
    blocks, and the router never has to send it.
    """

    def __init__(self, shape: BlockShape, memory: Tensor) -> None:
        self.blocks = len(memory) // shape.bytes
        kv, ids = memory.tensor_split([len(memory) - 4 * BLOCK_TOKENS * self.blocks])
        sizes = shape.layers, shape.kv_heads, self.blocks, shape.elements
        self._kv = kv.view(shape.dtype).view(sizes)
        self.layers = list(self._kv)
        self.token_ids = ids.view(torch.int32).view(self.blocks, BLOCK_TOKENS)

    def pack(self, block: int, out: Tensor) -> None:
        """Copy a block, which is spread over the layers, into one run of bytes."""
        for ours, packed in self._parts(block, out):
            packed.copy_(ours)

    def unpack(self, block: int, source: Tensor) -> None:
        for ours, packed in self._parts(block, source):
            ours.copy_(packed)

    def _parts(self, block: int, packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        parts = self._kv[:, :, block], self.token_ids[block]
        for part, run in zip(parts, packed.split([part.nbytes for part in parts]), strict=True):
            yield part, run.view(part.dtype).view(part.shape)
