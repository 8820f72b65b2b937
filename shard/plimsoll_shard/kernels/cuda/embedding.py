"""The vocabulary's matrix: the embedding lookup, and the logits."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.cuda.matmul import Matmul
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.weights.matrix import FloatMatrix

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels

_TILE = 1024


class CudaEmbedding(Embedding):
    def __init__(self, kernels: "CudaKernels", matrix: FloatMatrix) -> None:
        scratch = Scratch(kernels.scratch)
        self._head = Matmul(kernels, scratch, [matrix], kernels.logit_rows)
        self._logits = scratch.reserve(kernels.logit_rows * matrix.rows, kernels.dtype)

    def __call__(self, token_ids: Tensor, out: Tensor) -> None:
        weight = self._head.weight
        vocab_size, width = weight.shape
        grid = len(out), triton.cdiv(width, _TILE)
        _embed[grid](token_ids, weight, out, out.stride(0), vocab_size, width, _TILE)

    def logits(self, x: Tensor, out: Tensor) -> None:
        logits = self._logits.view(len(x), self._head.outputs)
        self._head(x, logits)
        out.copy_(logits)


@triton.jit(do_not_specialize=["token_ids"])
def _embed(
    token_ids: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    vocab_size: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    token = tl.load(token_ids + row).to(tl.int64)
    is_known = (columns < width) & (token >= 0) & (token < vocab_size)
    values = tl.load(weight + token * width + columns, mask=is_known, other=0)
    tl.store(out + row * out_stride + columns, values, mask=columns < width)
