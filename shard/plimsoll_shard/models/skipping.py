"""Lets warmup run one layer of each kind, and estimate the time that the others would have taken.

Layers of one kind share their workspace and keep nothing after a call. So a step through one of
them takes as much memory as a step through all of them.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.operation import Stage
from plimsoll_shard.spec.weights import KvScales, LinearWeight, VectorWeight
from plimsoll_shard.spec.workspace import logit_rows
from plimsoll_shard.weights.loader import Loader
from plimsoll_shard.weights.matrix import Matrix, QuantizedMatrix


@dataclass
class SkippedTime:
    """How much longer a step would have taken in full. Only a CPU's can be timed so."""

    # How many times as many keys a row reads at the end of the context as in this step.
    context_ratio: float = 1
    seconds: float = 0

    @contextmanager
    def measure(self, repeats: int = 1, reads_context: bool = False) -> Iterator[None]:
        """Time work that a full step does `repeats` times."""
        began = time.perf_counter()
        yield
        factor = repeats * (self.context_ratio if reads_context else 1)
        self.seconds += (factor - 1) * (time.perf_counter() - began)


class Block(NamedTuple):
    """The stages from one addition to the residual stream to the next: a norm, a layer and so on.

    A block's input is whatever the block before it left, so any block but the first can be skipped.
    """

    stages: Sequence[Stage]
    kind: int  # on this rank
    reads_context: bool = False


class ShortStep:
    """A decoder's step without its repeats: one block of each kind, and one chunk of logits."""

    def __init__(
        self,
        blocks: Sequence[Block],
        logits: Callable[[Tensor, Tensor], None],
        group: Group,
        skipped: SkippedTime,
    ) -> None:
        # Ranks hold different slices, so blocks that are alike on one may differ on another. A
        # block is skipped only if it is a repeat on all, so that their all-reduces match.
        kinds = [tuple(group.all_gather_int(block.kind)) for block in blocks]
        self._chosen = [(blocks[kinds.index(kind)], n) for kind, n in Counter(kinds).items()]
        self._logits, self._skipped = logits, skipped
        self._chunk_seconds: float | None = None  # of this step's first full chunk of logits

    def run_blocks(self, batch: Batch) -> None:
        self._chunk_seconds = None
        for block, repeats in self._chosen:
            with self._skipped.measure(repeats, block.reads_context):
                for stage in block.stages:
                    stage(batch)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Later chunks get copies of one row, so that sampling still works on real logits."""
        if len(hidden) < logit_rows(on_gpu=False):
            self._logits(hidden, out)
        elif self._chunk_seconds is None:
            began = time.perf_counter()
            self._logits(hidden, out)
            self._chunk_seconds = time.perf_counter() - began
        else:
            self._logits(hidden[:1], out[:1])
            out[1:] = out[0]
            self._skipped.seconds += self._chunk_seconds


class FormatRecorder:
    """A loader that notes the shape and format of each matrix.

    Equal specs do not make layers alike. A checkpoint may quantize each layer differently, and only
    its tensors tell for sure.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._formats: list[Hashable] = []
        self._groupings: dict[int, int] = {}

    def take_formats(self) -> Hashable:
        """Those of the matrices that were loaded since the last call."""
        formats, self._formats, self._groupings = tuple(self._formats), [], {}
        return formats

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix:
        matrix = self._loader.matrix(scope, weight, expert)
        self._formats.append((matrix.rows, matrix.columns))
        if isinstance(matrix, QuantizedMatrix):
            # With act-order, each layer has its own order of columns. What matters is whether there
            # is one, and which matrices share it, since those are fused.
            groups, seen = matrix.groups.numpy(), self._groupings
            grouping = seen.setdefault(hash(groups.tobytes()), len(seen))
            is_reordered = bool((groups[1:] < groups[:-1]).any())
            self._formats.append((matrix.layout, int(groups.max()), is_reordered, grouping))
        return matrix

    def has(self, scope: str, weight: LinearWeight) -> bool:
        return self._loader.has(scope, weight)

    def vector(self, scope: str, weight: VectorWeight) -> Tensor:
        return self._loader.vector(scope, weight)

    def kv_scales(self, scope: str, weight: KvScales) -> Tensor:
        return self._loader.kv_scales(scope, weight)
