"""How a layer declares its weights. The loader reads these, and `plan` counts their bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import NamedTuple

from plimsoll_shard.spec.quantization import QuantizedFormat


class Source(NamedTuple):
    """One place where a checkpoint may hold a matrix."""

    # The tensor's name, without `.weight`. For experts, `{expert}` stands for the expert's index.
    # An experts' name that has no `{expert}` is one tensor that stacks the matrices of them all.
    name: str
    # If it is fused with others, as in `qkv_proj`: where it starts, and the rows of the whole.
    first_row: int = 0
    fused_rows: int = 0
    # If its rows are interleaved with another matrix's, or reordered: of every `period` stored rows
    # from `first_row` on, it takes those at the offsets in `pattern`.
    pattern: Sequence[int] = ()
    period: int = 0
    # Whether a stack of experts is [experts, inputs, outputs]. Packed codes never are.
    is_transposed: bool = False


def split_fused(name: str, sizes: Mapping[str, int], repeats: int = 1) -> dict[str, Source]:
    """The matrices of a fused tensor, which has so many rows of each in turn, `repeats` times."""
    period, starts = sum(sizes.values()), accumulate(sizes.values(), initial=0)
    return {
        key: Source(name, start, repeats * period, range(size) if repeats > 1 else (), period)
        for (key, size), start in zip(sizes.items(), starts, strict=False)
    }


@dataclass(frozen=True)
class LinearWeight:
    """The `rows` and `columns` that one rank takes of a linear layer's matrix."""

    sources: tuple[Source, ...]  # the first that the checkpoint has is read
    outputs: int
    inputs: int
    rows: range
    columns: range
    has_bias: bool = False
    # Embeddings and routers are loaded as floats, even where the checkpoint has quantized them.
    is_quantizable: bool = True
    experts: int = 0  # the number of experts, if each has one such matrix
    is_float32: bool = False  # whatever the model's dtype

    def matrix_bytes(self, item_bytes: int, quantized: QuantizedFormat | None) -> int:
        """Of one expert's matrix, if there are several."""
        row_bytes = len(self.columns) * (4 if self.is_float32 else item_bytes)
        if quantized:
            row_bytes = quantized.row_bytes(self.columns, self.inputs)
        # Each matmul keeps an int32 for each column, and about two matrices share a matmul.
        order = 2 * len(self.columns) if quantized and quantized.is_reordered else 0
        return len(self.rows) * (row_bytes + 4 * self.has_bias) + order


@dataclass(frozen=True)
class VectorWeight:
    """A small tensor that is held in float32, such as a norm's weight."""

    name: str
    size: int
    offset: float = 0  # added to each element as it is loaded
    # The runs of its items that this rank holds, in this order. By default it holds them all.
    own: tuple[range, ...] = ()
    item_shape: tuple[
        int, ...
    ] = ()  # if an item is more than a number, as a convolution's taps are

    @property
    def own_shape(self) -> tuple[int, ...]:
        return sum(map(len, self.own)) or self.size, *self.item_shape

    @property
    def nbytes(self) -> int:
        return 4 * prod(self.own_shape)


@dataclass(frozen=True)
class KvScales:
    """The scales of an attention layer's keys and values in an FP8 cache. They are optional."""

    heads: int
    own: range

    @property
    def nbytes(self) -> int:
        return 2 * 4 * len(self.own)


Weight = LinearWeight | VectorWeight | KvScales


def column_parallel(
    *sources: str | Source,
    outputs: int,
    inputs: int,
    own: range,
    has_bias: bool = False,
    is_quantizable: bool = True,
    experts: int = 0,
) -> LinearWeight:
    """Each rank computes its `own` outputs from all inputs."""
    return LinearWeight(
        _sources(sources), outputs, inputs, own, range(inputs), has_bias, is_quantizable, experts
    )


def replicated(
    *sources: str | Source,
    outputs: int,
    inputs: int,
    has_bias: bool = False,
    is_quantizable: bool = True,
) -> LinearWeight:
    """Every rank computes all outputs."""
    rows, columns = range(outputs), range(inputs)
    return LinearWeight(_sources(sources), outputs, inputs, rows, columns, has_bias, is_quantizable)


def row_parallel(
    *sources: str | Source,
    outputs: int,
    inputs: int,
    own: range,
    has_bias: bool = False,
    experts: int = 0,
) -> LinearWeight:
    """Each rank takes its `own` inputs, so the result is the sum over the ranks."""
    return LinearWeight(
        _sources(sources), outputs, inputs, range(outputs), own, has_bias, experts=experts
    )


def _sources(sources: tuple[str | Source, ...]) -> tuple[Source, ...]:
    return tuple(Source(each) if isinstance(each, str) else each for each in sources)
