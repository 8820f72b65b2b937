"""The vocabulary's matrix, which tied models use both for the embedding and for the logits."""

import torch
from torch import Tensor

from plimsoll_shard.kernels.matmul import DenseMatmul
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.weights.matrix import Matrix, as_floats


class Embedding(Operation):
    name = "embedding"

    def __init__(self, kernels: Kernels, matrix: Matrix) -> None:
        """Only if `kernels.takes_quantized_embedding` may it be quantized, as QUANTIZED_HEAD."""
        self._matmul = DenseMatmul(kernels, as_floats(matrix))

    def __call__(self, token_ids: Tensor, out: Tensor) -> None:
        """`out` is float32. An id outside the matrix, which is another rank's, gives zeros."""
        weight = self._matmul.weight
        inside = token_ids.clamp(0, len(weight) - 1)
        out.copy_(torch.where((inside == token_ids)[:, None], weight[inside], 0))

    def logits(self, x: Tensor, out: Tensor) -> None:
        """`x` has the activation dtype and at most `logit_rows` rows. `out` is float32."""
        out.copy_(self._matmul(x))
