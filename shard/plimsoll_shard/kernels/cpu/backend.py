"""The operations, as calls into the kernels on buffers that are allocated once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plimsoll_proto.sizes import round_up
from plimsoll_shard.kernels.backend import (
    Attention,
    Batch,
    Expert,
    HeadNorms,
    Heads,
    Routing,
    Stack,
    Transform,
)
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu._kernels import Epilogue, Kernels
from plimsoll_shard.kernels.cpu.buffers import Buffer, Workspace
from plimsoll_shard.kernels.cpu.packing import Packed, Packer, address
from plimsoll_shard.spec.cache import BLOCK_TOKENS
from plimsoll_shard.weights.matrix import Matrix

assert _kernels.BLOCK_TOKENS == BLOCK_TOKENS, "the kernels were built from other sources"


class _Product:
    def __init__(self, kernels: Kernels, workspace: Workspace, packed: Packed) -> None:
        self._kernels, self._workspace, self._packed = kernels, workspace, packed

    def multiply(self, activations: Tensor, out: Tensor, epilogue: Epilogue) -> Tensor:
        self._kernels.linear(
            self._packed.weights,
            activations.data_ptr(),
            activations.stride(0),
            activations.shape[0],
            out.data_ptr(),
            out.stride(0),
            epilogue,
            self._workspace.address,
        )
        return out

    def add_to(self, residual: Tensor, activations: Tensor) -> None:
        self.multiply(activations, residual, Epilogue.add)


class _Vocabulary(_Product):
    def __init__(
        self, kernels: Kernels, workspace: Workspace, packed: Packed, residual: Buffer
    ) -> None:
        super().__init__(kernels, workspace, packed)
        self._residual = residual

    def lookup(self, token_ids: Tensor) -> Tensor:
        rows = token_ids.shape[0]
        out = self._residual.take(rows)
        self._kernels.lookup(
            self._packed.weights, token_ids.data_ptr(), rows, out.data_ptr(), self._residual.stride
        )
        return out

    def project(self, activations: Tensor, out: Tensor) -> None:
        self.multiply(activations, out, Epilogue.store)


class _Experts:
    def __init__(
        self,
        kernels: Kernels,
        workspace: Workspace,
        packer: Packer,
        routing: Routing,
        experts: Sequence[Expert],
    ) -> None:
        self._kernels, self._workspace = kernels, workspace
        router = packer.pack(routing.router)
        gate_ups = [packer.pack(expert.gate, expert.up) for expert in experts]
        downs = [packer.pack(expert.down) for expert in experts]
        self._packed = router, gate_ups, downs
        self.mixture = _kernels.Experts(
            router.weights,
            [packed.weights for packed in gate_ups],
            [packed.weights for packed in downs],
            routing.per_row,
            routing.normalises,
        )

    def add_to(self, residual: Tensor, activations: Tensor, is_crowded: bool) -> None:
        self._kernels.experts(
            self.mixture,
            activations.data_ptr(),
            activations.stride(0),
            activations.shape[0],
            residual.data_ptr(),
            residual.stride(0),
            is_crowded,
            self._workspace.address,
        )


class _Recorded:
    """Notes the kernel calls that the layers make, and from then on has C++ make them."""

    def __init__(self, kernels: Kernels, workspace: Workspace, layers: Stack) -> None:
        self._kernels, self._workspace, self._layers = kernels, workspace, layers
        self._program = _kernels.Program()
        self._places: tuple[int, ...] = ()

    def __call__(self, residual: Tensor, batch: Batch, caches: list[Tensor]) -> None:
        # The calls hold these, and warmup tries several pools. A pool's layers move together.
        places = address(residual), self._workspace.address, address(caches[0]), caches[0].shape[1]
        if places != self._places:
            program = _kernels.Program()
            self._kernels.record_into(program)
            try:
                self._layers(residual, batch, caches)
            finally:
                self._kernels.record_into(None)
            self._program, self._places = program, places
        self._program.run(residual.shape[0], _addresses(batch), batch.crowds_experts)


def _addresses(batch: Batch) -> _kernels.Batch:
    spans, tables = batch.spans, batch.block_tables
    return _kernels.Batch(
        address(spans), spans.shape[0], address(tables), tables.stride(0), address(batch.rotation)
    )


class CpuBackend:
    device = torch.device("cpu")
    qkv_dtype = torch.float32
    is_capturable = True
    sums_across_ranks = False

    def __init__(self, dtype: torch.dtype, instruction_set: str, max_rows: int) -> None:
        self.name = f"cpu ({instruction_set})"
        self.dtype = dtype
        stored = _kernels.Format[str(dtype).removeprefix("torch.")]
        self._kernels = _kernels.select(instruction_set, stored)
        self._activations = torch.bfloat16 if self._kernels.bfloat16_activations else torch.float32
        self._packer = Packer(dtype)
        self._max_rows = max_rows
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self._workspace = Workspace()

    def settle(self) -> None:
        """Nothing is put off."""

    def record(self, layers: Stack) -> Stack:
        return _Recorded(self._kernels, self._workspace, layers)

    def block_elements(self, head_size: int) -> int:
        return 2 * BLOCK_TOKENS * round_up(head_size, _kernels.HEAD_ALIGNMENT)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Transform:
        buffer = self._activation_buffer("norm", len(weight))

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
        return self._transform([matrix], Epilogue.store, self._buffer("linear", matrix.rows))

    def gated_linear(self, gate: Matrix, up: Matrix) -> Transform:
        buffer = self._activation_buffer("gate", gate.rows)
        return self._transform([gate, up], Epilogue.gate, buffer)

    def projection(self, matrix: Matrix) -> _Product:
        return self._product([matrix])

    def vocabulary(self, matrix: Matrix) -> _Vocabulary:
        residual = self._buffer("residual", matrix.columns)
        return _Vocabulary(self._kernels, self._workspace, self._packer.pack(matrix), residual)

    def experts(self, routing: Routing, experts: Sequence[Expert]) -> _Experts:
        layer = _Experts(self._kernels, self._workspace, self._packer, routing, experts)
        self._workspace.reserve(self._kernels.experts_workspace(layer.mixture, self._max_rows))
        return layer

    def attention(self, heads: Heads, norms: HeadNorms | None = None) -> Attention:
        buffer = self._activation_buffer("attention", heads.queries * heads.size)
        self._workspace.reserve(self._kernels.attention_workspace(self._max_rows))
        shape = heads.queries, heads.kv, heads.size, heads.scale, heads.window, heads.softcap

        def attend(qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
            out = buffer.take(qkv.shape[0])
            query_norm, key_norm, epsilon = norms or (None, None, 0)
            self._kernels.attention(
                _kernels.Heads(*shape, address(query_norm), address(key_norm), epsilon),
                _addresses(batch),
                qkv.data_ptr(),
                qkv.stride(0),
                qkv.shape[0],
                cache.data_ptr(),
                cache.shape[1],
                out.data_ptr(),
                buffer.stride,
                self._workspace.address,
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

    def _product(self, matrices: list[Matrix]) -> _Product:
        packed = self._packer.pack(*matrices)
        row_bytes = packed.reordered_width * self._activations.itemsize
        self._workspace.reserve(self._max_rows * row_bytes)
        return _Product(self._kernels, self._workspace, packed)

    def _transform(self, matrices: list[Matrix], epilogue: Epilogue, out: Buffer) -> Transform:
        multiply, take = self._product(matrices).multiply, out.take
        return lambda activations: multiply(activations, take(activations.shape[0]), epilogue)

    def _activation_buffer(self, role: str, width: int) -> Buffer:
        # Products with bfloat16 weights read in pairs, so a row of odd width ends in a zero.
        return self._buffer(role, width, self._activations, multiple=2)

    def _buffer(
        self, role: str, width: int, dtype: torch.dtype = torch.float32, multiple: int = 1
    ) -> Buffer:
        if (role, width) not in self._buffers:
            stride = round_up(width, multiple)
            self._buffers[role, width] = Buffer(self._max_rows, width, stride, dtype)
        return self._buffers[role, width]
