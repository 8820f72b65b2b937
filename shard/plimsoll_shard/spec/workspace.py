"""How a layer declares its workspace: the preallocated buffers for its activations."""

from enum import Enum, auto
from typing import NamedTuple

from plimsoll_proto.sizes import ceil_div
from plimsoll_shard.spec.quantization import UNQUANTIZED, QuantizationConfig

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
# For a step of many tokens, a GPU dequantizes up to this many weights at a time.
DEQUANTIZED_ELEMENTS = 2**25
# FP8 weights have a scale for each row, or for each square block of this size.
FP8_BLOCK = 128
# torch's FP8 matmul allocates its result, so it is given no more rows than this at a time.
SCALED_MM_ROWS = 2048
# A CPU rounds activations in blocks of this many or more, unless the weights' groups are smaller.
_ROUNDED_BLOCK, _BLOCK_HEADER_BYTES = 32, 12


def logit_rows(on_gpu: bool) -> int:
    """Logits are computed for this many rows at a time, however many a step needs.

    Each time reads the whole LM head, and a GPU multiplies about 256 rows in the time of that.
    """
    return 256 if on_gpu else 64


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
    # It has `logit_rows` so many times. None is a row for each token of the largest step.
    logit_chunks: int | None = None


def residual_stream(hidden_size: int) -> Buffer:
    return Buffer("residual", hidden_size, Element.FLOAT32)


class ElementBytes(NamedTuple):
    """The bytes in one element of each kind of tensor, for one device and model dtype."""

    weight: int
    activation: int
    output: int
    # The kernels' scratch memory also depends on these two.
    on_gpu: bool = False
    quantization: QuantizationConfig = UNQUANTIZED

    def of(self, element: Element) -> int:
        return {Element.ACTIVATION: self.activation, Element.OUTPUT: self.output}.get(element, 4)

    def permuted_input(self, rows: int, inputs: int) -> int:
        """The bytes of the input's copy that a matmul makes for GPTQ's activation order."""
        return rows * inputs * self.activation if self.quantization.is_reordered else 0

    def prepared_input(self, rows: int, inputs: int) -> int:
        """The same on a CPU, where integer weights take a copy that is rounded to 8 bits."""
        formats = self.quantization.formats
        blocks = [min(_ROUNDED_BLOCK, x.group_size or inputs) for x in formats if x.code.is_integer]
        if not blocks or self.weight == DTYPE_BYTES["float32"]:
            return self.permuted_input(rows, inputs)
        rounded = rows * (inputs + ceil_div(inputs, min(blocks)) * _BLOCK_HEADER_BYTES)
        return max(rounded, self.permuted_input(rows, inputs))

    def cpu_experts_scratch(self, choices: int, width: int, inner: int) -> int:
        """For so many pairs of a token and an expert."""
        inputs = choices * width * self.activation
        # The second GEMM's prepared input reuses the memory of the first one's input.
        inputs = max(inputs, self.prepared_input(choices, inner))
        return inputs + choices * (inner * self.activation + width * self.output)

    def linear_scratch(self, rows: int, *shapes: tuple[int, int]) -> int:
        """The most that any of some linear layers needs. A shape is (inputs, outputs)."""
        if self.on_gpu:
            return max(self.gpu_linear_scratch(rows, *shape) for shape in shapes)
        return self.prepared_input(rows, max(inputs for inputs, _ in shapes))

    def gpu_linear_scratch(self, rows: int, inputs: int, outputs: int) -> int:
        dequantized = (
            min(DEQUANTIZED_ELEMENTS, inputs * outputs) if self.quantization.formats else 0
        )
        if fp8 := self.fp8_input(rows, inputs):
            fp8 += min(rows, SCALED_MM_ROWS) * outputs * self.output
        return self.permuted_input(rows, inputs) + max(fp8, dequantized * self.weight)

    def fp8_input(self, rows: int, inputs: int) -> int:
        """The bytes of the input's copy that a GPU rounds for W8A8, with its scales."""
        return rows * (inputs + 4) * any(x.rounds_inputs for x in self.quantization.formats)
