"""Steps replayed from CUDA graphs: their fixed inputs, their padding and the choice of one.

The kernels' grids depend only on a step's numbers of rows and spans. So a graph holds any step that
has no more of either, whatever mix of prompts, drafts and decodes it is. The device captures a
graph (`devices.capture`). The rest is the same on any device.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from plimsoll_shard.devices.capture import Capture, GraphShape, Replay
from plimsoll_shard.devices.transfer import Transfer
from plimsoll_shard.inputs import pack_padded_inputs


class Graph(NamedTuple):
    shape: GraphShape
    inputs: Tensor
    replay: Replay  # gives the step's rows, and then those of its padding


class StepGraphs:
    def __init__(
        self, forward: Callable[[Tensor, int], Tensor], transfer: Transfer, padding_slot: int
    ) -> None:
        """`forward` takes packed inputs and their count of spans."""
        self._forward = forward
        self._upload = transfer.upload
        self._padding_slot = padding_slot
        self._graphs: list[Graph] = []  # from the smallest

    def warm_up(self, shape: GraphShape) -> None:
        """Run one step eagerly, since first-time work such as compiling cannot be captured."""
        self._forward(self._padded([], [], shape), shape.spans)

    def capture(self, shapes: Iterable[GraphShape], capture: Capture) -> None:
        # The largest goes first, so that the others find room in the memory that it has taken.
        graphs = [self._capture_one(shape, capture) for shape in sorted(shapes, reverse=True)]
        self._graphs = graphs[::-1]

    def release(self) -> None:
        self._graphs = []

    def load(self, spans: list[int], token_ids: list[int]) -> Graph | None:
        """Put a step into the inputs of the smallest graph that holds it, if any does."""
        step = GraphShape(len(token_ids), len(spans) // 3)
        for graph in self._graphs:
            if graph.shape.holds(step):
                graph.inputs.copy_(self._padded(spans, token_ids, graph.shape))
                return graph
        return None

    def _capture_one(self, shape: GraphShape, capture: Capture) -> Graph:
        inputs = self._padded([], [], shape)
        return Graph(shape, inputs, capture(lambda: self._forward(inputs, shape.spans)))

    def _padded(self, spans: list[int], token_ids: list[int], shape: GraphShape) -> Tensor:
        return self._upload(pack_padded_inputs(spans, token_ids, shape, self._padding_slot))
