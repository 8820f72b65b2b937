"""How a layer declares the buffers that a step's results go to."""

from enum import Enum, auto
from typing import NamedTuple

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
# Logits are computed for this many rows at a time, however many a step needs.
LOGIT_ROWS = 64


class Element(Enum):
    """What a buffer holds. The kernels decide which dtype the first two have."""

    ACTIVATION = auto()  # goes into a matmul
    OUTPUT = auto()  # comes out of one
    FLOAT32 = auto()
    INT32 = auto()


class Buffer(NamedTuple):
    """Layers run one at a time, so all that declare the same buffer share it."""

    name: str
    width: int
    element: Element
    rows: int | None = None  # None is a row for each token of the largest step


class ElementBytes(NamedTuple):
    """On one kind of device, for a model in one dtype."""

    weight: int  # and the KV cache
    activation: int
    output: int

    def of(self, element: Element) -> int:
        return {Element.ACTIVATION: self.activation, Element.OUTPUT: self.output}.get(element, 4)
