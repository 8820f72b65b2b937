"""The operations, as calls into the kernels on buffers that are allocated once."""

import torch
from torch import Tensor

from plimsoll_proto.sizes import round_up
from plimsoll_shard.config import BLOCK_TOKENS
from plimsoll_shard.ops.backend import Attention, Batch, HeadNorms, Heads, Transform
from plimsoll_shard.ops.cpu import _kernels
from plimsoll_shard.ops.cpu._kernels import Epilogue, Kernels
from plimsoll_shard.ops.cpu.packing import Packer
from plimsoll_shard.weights.matrix import Matrix

assert _kernels.BLOCK_TOKENS == BLOCK_TOKENS, "the kernels were built from other sources"


class _Buffer:
    """Room for one kind of result, shared by all layers."""

    def __init__(self, max_rows: int, width: int, dtype: torch.dtype) -> None:
        # Products read 16-bit activations in pairs, so a row of odd width ends in a zero.
        self.stride = round_up(width, 2) if dtype == torch.bfloat16 else width
        self._whole = torch.zeros(max_rows, self.stride, dtype=dtype)[:, :width]
        self._view, self._rows = self._whole, max_rows

    def take(self, rows: int) -> Tensor:
        if rows != self._rows:  # slicing costs more than a small kernel
            self._view, self._rows = self._whole.narrow(0, 0, rows), rows
        return self._view


class _Product:
    def __init__(self, kernels: Kernels, packer: Packer, matrices: list[Matrix]) -> None:
        self._kernels = kernels
        self._panels, self._bias = packer.pack(matrices)
        self._depth, self._outputs = matrices[0].columns, matrices[0].rows
        bias = 0 if self._bias is None else self._bias.data_ptr()
        self._matrix = self._depth, self._panels.data_ptr(), bias, self._outputs

    def multiply(self, activations: Tensor, out: Tensor, epilogue: Epilogue) -> Tensor:
        self._kernels.linear(
            activations.data_ptr(),
            activations.stride(0),
            activations.shape[0],
            *self._matrix,
            out.data_ptr(),
            out.stride(0),
            epilogue,
        )
        return out

    def add_to(self, residual: Tensor, activations: Tensor) -> None:
        self.multiply(activations, residual, Epilogue.add)


class _Vocabulary(_Product):
    def __init__(self, kernels: Kernels, packer: Packer, matrix: Matrix, residual: _Buffer) -> None:
        super().__init__(kernels, packer, [matrix])
        self._residual = residual

    def lookup(self, token_ids: Tensor) -> Tensor:
        out = self._residual.take(len(token_ids))
        self._kernels.lookup(
            token_ids.data_ptr(),
            len(token_ids),
            self._panels.data_ptr(),
            self._depth,
            self._outputs,
            out.data_ptr(),
            self._residual.stride,
        )
        return out

    def project(self, activations: Tensor, out: Tensor) -> None:
        self.multiply(activations, out, Epilogue.store)


class CpuBackend:
    device = torch.device("cpu")
    qkv_dtype = torch.float32
    is_capturable = True

    def __init__(self, dtype: torch.dtype, instruction_set: str, max_rows: int) -> None:
        self.name = f"cpu ({instruction_set})"
        self.dtype = dtype
        stored = _kernels.Format[str(dtype).removeprefix("torch.")]
        self._kernels = _kernels.select(instruction_set, stored)
        self._activations = torch.bfloat16 if self._kernels.bfloat16_activations else torch.float32
        self._packer = Packer(dtype)
        self._max_rows = max_rows
        self._buffers: dict[tuple[str, int], _Buffer] = {}

    def block_elements(self, head_size: int) -> int:
        return 2 * BLOCK_TOKENS * round_up(head_size, _kernels.HEAD_ALIGNMENT)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Transform:
        buffer = self._buffer("norm", len(weight), self._activations)

        def normalise(residual: Tensor) -> Tensor:
            rows, width = residual.shape
            out = buffer.take(rows)
            self._kernels.rms_norm(
                residual.data_ptr(),
                residual.stride(0),
                rows,
                width,
                weight.data_ptr(),
                epsilon,
                out.data_ptr(),
                buffer.stride,
            )
            return out

        return normalise

    def linear(self, matrix: Matrix) -> Transform:
        return self._transform([matrix], Epilogue.store, torch.float32)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Transform:
        return self._transform([gate, up], Epilogue.gate, self._activations)

    def projection(self, matrix: Matrix) -> _Product:
        return _Product(self._kernels, self._packer, [matrix])

    def vocabulary(self, matrix: Matrix) -> _Vocabulary:
        residual = self._buffer("residual", matrix.columns, torch.float32)
        return _Vocabulary(self._kernels, self._packer, matrix, residual)

    def attention(self, heads: Heads, norms: HeadNorms | None = None) -> Attention:
        buffer = self._buffer("attention", heads.queries * heads.size, self._activations)
        shape = heads.queries, heads.kv, heads.size, heads.scale

        def attend(qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
            out = buffer.take(qkv.shape[0])
            self._kernels.attention(
                qkv.data_ptr(),
                qkv.stride(0),
                batch.rotation.data_ptr(),
                batch.spans.data_ptr(),
                batch.spans.shape[0],
                batch.block_tables.data_ptr(),
                batch.block_tables.stride(0),
                cache.data_ptr(),
                cache.shape[1],
                *shape,
                out.data_ptr(),
                buffer.stride,
            )
            return out

        return attend

    def sample(self, logits: Tensor, knobs: Tensor, masks: Tensor, out: Tensor) -> None:
        self._kernels.sample(
            logits.data_ptr(),
            logits.stride(0),
            *logits.shape,
            knobs.data_ptr(),
            masks.data_ptr(),
            masks.stride(0),
            out.data_ptr(),
        )

    def _transform(
        self, matrices: list[Matrix], epilogue: Epilogue, dtype: torch.dtype
    ) -> Transform:
        multiply = _Product(self._kernels, self._packer, matrices).multiply
        take = self._buffer(epilogue.name, matrices[0].rows, dtype).take
        return lambda activations: multiply(activations, take(activations.shape[0]), epilogue)

    def _buffer(self, role: str, width: int, dtype: torch.dtype) -> _Buffer:
        if (role, width) not in self._buffers:
            self._buffers[role, width] = _Buffer(self._max_rows, width, dtype)
        return self._buffers[role, width]
