"""The one contract that all operations keep, and the choice between their versions.

An operation is built once, from its weights and settings. A call takes plain tensors with a row for
each token, and writes its result to a tensor that it is given. A tensor's rows may be strided.
When a call returns, its work is done or queued on the device's stream: it leaves nothing for a
later operation to finish.

The docstrings name two dtypes that the back end chooses. The "activation dtype" is that of a
matmul's input, and the "output dtype" is that of its result.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.spec.workspace import logit_rows

P = ParamSpec("P")
T = TypeVar("T", bound="Operation")

# A piece of a forward pass. It makes the same calls in every step, whatever is in the batch.
Stage = Callable[[Batch], None]


class Operation:
    """A subclass is a reference implementation for any device. Tuned kernels subclass it in turn.

    What a definition allocates while it runs is bounded: it grows neither with the context nor with
    the values in its input.
    """

    name: ClassVar[str]
    # False if it reads values back from the device, which a CUDA graph cannot do.
    is_capturable: ClassVar[bool] = True
    # True for a tuned kernel that rounds a matmul's inputs to FP8, which its definition does not.
    rounds_inputs = False

    def near_ties(self, *arguments: Any) -> Tensor | None:
        """For an operation that makes a choice: the rows of a call in which rounding decides it.

        The probe does not compare those.
        """
        return None


class NoKernelError(Exception):
    """A tuned kernel's constructor raises this to fall back to the reference implementation."""


class Kernels:
    """A kernel back end, which builds a shard's operations.

    This base class has no tuned kernels, and is what `--kernels reference` selects.
    """

    name = "reference"
    # For each definition, the version that replaces it.
    tuned: ClassVar[Mapping[Any, Any]] = {}
    # The rows of a buffer of activations are padded with zeros to a multiple of this many elements.
    row_multiple = 1
    # Whether `Embedding` can be built from a matrix in the format of a quantized LM head.
    takes_quantized_embedding = False
    # Whether the probe compares the tuned kernels with their definitions.
    is_compared = False
    # The names of the operations whose tuned kernels have not passed that, and are not used.
    excluded: frozenset[str] = frozenset()

    def __init__(self, dtype: torch.dtype, device: torch.device, max_rows: int) -> None:
        self.dtype = dtype  # of the weights and the KV cache
        self.activation_dtype = dtype  # of what goes into a matmul
        self.output_dtype = torch.float32  # of what comes out of one
        self.device = device
        self.max_rows = max_rows  # the most tokens that a step has
        self.logit_rows = logit_rows(on_gpu=device.type != "cpu")
        # The names of the operations built so far that have no tuned kernel, and whether a CUDA
        # graph can capture all the operations built so far.
        self.untuned: set[str] = set()
        self.is_capturable = True

    @property
    def saved_weight_bytes(self) -> int:
        """How much less than their specs declare the weights so far take, through compression."""
        return 0

    def build(
        self, definition: Callable[Concatenate["Kernels", P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """The tuned version of an operation if there is one, and otherwise its definition."""
        try:
            if definition not in self.tuned or cast(Operation, definition).name in self.excluded:
                raise NoKernelError
            operation = cast(T, self.tuned[definition](self, *args, **kwargs))
        except NoKernelError:
            operation = definition(self, *args, **kwargs)
            self.untuned.add(operation.name)
        self.is_capturable &= operation.is_capturable
        return operation

    def token_buffer(self, width: int, dtype: torch.dtype) -> Tensor:
        """Allocate a row for each token of the largest step. Replayed calls may point to it."""
        return torch.zeros(self.max_rows, width, dtype=dtype, device=self.device)

    def plan_step(self, batch: Batch) -> None:
        """Prepare what the kernels of all layers share in a step, such as attention's plan."""

    def chain(self, stages: Sequence[Stage]) -> Stage:
        """Combine the stages into one that runs them in order. A back end may replay it."""

        def run(batch: Batch) -> None:
            for stage in stages:
                stage(batch)

        return run
