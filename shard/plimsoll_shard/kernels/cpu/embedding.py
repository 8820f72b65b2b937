"""The vocabulary's matrix. It is packed for the matmul, and embeddings are read out of that."""

from torch import Tensor

from plimsoll_shard.kernels.cpu._kernels import Epilogue
from plimsoll_shard.kernels.cpu.arguments import rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.weights.matrix import Matrix


class CpuEmbedding(Embedding):
    def __init__(self, kernels: Runtime, matrix: Matrix) -> None:
        self._library, self._packed = kernels.library, kernels.pack(matrix)

    def __call__(self, token_ids: Tensor, out: Tensor) -> None:
        self._library.embedding(self._packed.matrix, rows(token_ids, "token_ids"), rows(out))

    def logits(self, x: Tensor, out: Tensor) -> None:
        self._library.linear(self._packed.matrix, Epilogue.store, rows(x), rows(out))
