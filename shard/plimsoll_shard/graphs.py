"""Decode steps replayed from CUDA graphs: their fixed inputs, their padding and the choice of one.

The device captures a graph (`devices.capture`). The rest is the same on any device.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from plimsoll_shard.devices.capture import Capture, Replay
from plimsoll_shard.devices.transfer import Transfer
from plimsoll_shard.inputs import pack_inputs


class _Graph(NamedTuple):
    inputs: Tensor
    replay: Replay


class DecodeGraphs:
    def __init__(
        self, forward: Callable[[Tensor, int], Tensor], transfer: Transfer, padding_slot: int
    ) -> None:
        """`forward` takes packed inputs and their count of spans."""
        self._forward = forward
        self._upload = transfer.upload
        self._padding = [padding_slot, 0, 1]  # a span
        self._graphs: dict[int, _Graph] = {}
        self._sizes: list[int] = []

    def warm_up(self, size: int) -> None:
        """Run one step eagerly, since first-time work such as compiling cannot be captured."""
        self._forward(self._all_padding(size), size)

    def capture(self, sizes: Sequence[int], capture: Capture) -> None:
        # The largest goes first, so that the others find room in the memory that it has taken.
        for size in sorted(sizes, reverse=True):
            self._graphs[size] = self._capture_one(size, capture)
        self._sizes = sorted(self._graphs)

    def release(self) -> None:
        self._graphs, self._sizes = {}, []

    def run(self, spans: list[int], token_ids: list[int]) -> Tensor | None:
        """The step's rows and then those of its padding, or None if no graph holds the step."""
        index = bisect_left(self._sizes, len(token_ids))
        if index == len(self._sizes) or len(token_ids) > len(spans) // 3:
            return None
        size = self._sizes[index]
        graph = self._graphs[size]
        graph.inputs.copy_(self._padded(spans, token_ids, size))
        return graph.replay()

    def _capture_one(self, size: int, capture: Capture) -> _Graph:
        inputs = self._all_padding(size)
        return _Graph(inputs, capture(lambda: self._forward(inputs, size)))

    def _all_padding(self, size: int) -> Tensor:
        return self._padded([], [], size)

    def _padded(self, spans: list[int], token_ids: list[int], size: int) -> Tensor:
        missing = size - len(token_ids)
        return self._upload(pack_inputs(spans + self._padding * missing, token_ids + [0] * missing))
