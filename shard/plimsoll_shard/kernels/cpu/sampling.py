"""Drawing a token from each row of logits, without sorting them."""

from torch import Tensor

from plimsoll_shard.kernels.cpu.arguments import rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.sampling import Sample


class CpuSample(Sample):
    def __init__(self, kernels: Runtime) -> None:
        self._library = kernels.library

    def __call__(self, logits: Tensor, parameters: Tensor, masks: Tensor, out: Tensor) -> None:
        self._library.sample(rows(logits), rows(parameters), rows(masks), rows(out))
