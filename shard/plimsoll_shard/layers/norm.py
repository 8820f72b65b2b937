"""RMS norms inside a layer, over channels that tensor parallelism may have split."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from plimsoll_shard.kernels.norm import RmsNorm, SplitRmsNorm
from plimsoll_shard.layers.base import Resources
from plimsoll_shard.layers.workspace import Rows


class SplitVector(NamedTuple):
    """This rank's part of a vector to normalise."""

    x: Rows
    out: Rows
    weight: Tensor
    column: int  # which of the layer's vectors it is
    size: int  # of the whole vector, times the number of ranks that have this same part


class _NormsAcrossShards:
    """One all-reduce gives every rank the mean square of each of the layer's vectors."""

    def __init__(
        self, resources: Resources, vectors: Sequence[SplitVector], epsilon: float
    ) -> None:
        self._group, self._mean_squares = resources.group, resources.buffer("mean_squares")
        self._norms = [
            (
                resources.kernels.build(SplitRmsNorm, each.weight, epsilon, each.size),
                self._mean_squares.columns(each.column, each.column + 1),
                each,
            )
            for each in vectors
        ]

    def __call__(self) -> None:
        self._mean_squares.tensor.zero_()
        for norm, column, vector in self._norms:
            norm.mean_square(vector.x.tensor, column.tensor)
        self._group.all_reduce(self._mean_squares.tensor)
        for norm, column, vector in self._norms:
            norm(vector.x.tensor, column.tensor, vector.out.tensor)


def rms_norms(
    resources: Resources,
    vectors: Sequence[SplitVector],
    epsilon: float,
    is_split: bool,
    groups: int = 1,
) -> Callable[[], None]:
    """Unless they are split, each of `vectors` is `groups` whole ones, and needs no all-reduce."""
    if is_split:
        return _NormsAcrossShards(resources, vectors, epsilon)
    norms = [resources.kernels.build(RmsNorm, each.weight, epsilon, groups) for each in vectors]

    def run() -> None:
        for norm, vector in zip(norms, vectors, strict=True):
            norm(vector.x.tensor, vector.out.tensor)

    return run
