"""The base class of layers, and how a layer gets its weights, buffers and kernels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.layers.rotary import Rotations
from plimsoll_shard.layers.workspace import Rows, Workspace
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.weights import LinearWeight, VectorWeight
from plimsoll_shard.weights.loader import Loader
from plimsoll_shard.weights.matrix import Matrix


@dataclass(frozen=True)
class Shared:
    """What all layers of one rank's model have in common."""

    rank: Rank
    kernels: Kernels
    loader: Loader
    workspace: Workspace
    rotations: Rotations


class Resources:
    """Gives one layer the weights and buffers that its spec declares, and no others."""

    def __init__(self, spec: LayerSpec, scope: str, shared: Shared) -> None:
        self.rank, self.kernels, self.rotations = shared.rank, shared.kernels, shared.rotations
        self._scope, self._loader = scope, shared.loader
        self._weights = spec.weights(shared.rank)
        self._buffers = {b.name: shared.workspace.get(b) for b in spec.workspace(shared.rank)}

    def buffer(self, name: str) -> Rows:
        return self._buffers[name]

    def vector(self, name: str) -> Tensor:
        weight = self._weights[name]
        assert isinstance(weight, VectorWeight)
        return self._loader.vector(self._scope, weight)

    def matrix(self, name: str, expert: int = 0) -> Matrix:
        weight = self._weights[name]
        assert isinstance(weight, LinearWeight)
        return self._loader.matrix(self._scope, weight, expert)

    def fused_matrices(self, *names: str, expert: int = 0) -> list[Matrix]:
        """Load matrices that have the same input, and check that one matmul can fuse them."""
        first, *others = matrices = [self.matrix(name, expert) for name in names]
        if not all(map(first.has_same_groups, others)):
            raise self.error(
                f"{', '.join(names)} share their input, but differ in g_idx or are not all "
                "quantized. Plimsoll multiplies them as one, so use another checkpoint"
            )
        return matrices

    def error(self, problem: str) -> StartError:
        return StartError(f"In the checkpoint's {self._scope.rstrip('.')}, {problem}.")


class Layer(ABC):
    """Implements one kind of spec, as in `class MlpLayer(Layer, spec=Mlp)`."""

    _by_spec: ClassVar[dict[type[LayerSpec], type["Layer"]]] = {}

    def __init_subclass__(cls, spec: type[LayerSpec]) -> None:
        Layer._by_spec[spec] = cls

    @staticmethod
    def build(spec: LayerSpec, resources: Resources) -> "Layer":
        return Layer._by_spec[type(spec)](spec, resources)

    @abstractmethod
    def __init__(self, spec: Any, resources: Resources) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch, cache: PagedCache | None, out: Tensor) -> None:
        """Write this rank's partial result to `out`. The decoder all-reduces it.

        It must make the same calls in every step, since they may be recorded and replayed.
        """
