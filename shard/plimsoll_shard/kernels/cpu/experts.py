"""The experts of a mixture, as two grouped matmuls."""

from collections.abc import Sequence

from torch import Tensor

from plimsoll_proto.sizes import round_up
from plimsoll_shard.kernels.cpu._kernels import GROUP_ALIGNMENT, ExpertMatrices
from plimsoll_shard.kernels.cpu.arguments import rows
from plimsoll_shard.kernels.cpu.linear import gate_epilogue
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import can_fuse


class CpuFusedExperts(FusedExperts):
    is_capturable = True

    def __init__(
        self, kernels: Runtime, experts: Sequence[Expert], activation: Activation, per_token: int
    ) -> None:
        is_fused = all(up and can_fuse(gate, up) for gate, up, _ in experts)
        epilogue, pack = gate_epilogue(activation, is_fused), kernels.packer.pack
        self._library = library = kernels.library
        self._packed = (
            [pack(gate, up) if up and is_fused else pack(gate) for gate, up, _ in experts],
            [pack(up) for _, up, _ in experts if up and not is_fused],
            [pack(each.down) for each in experts],
        )
        gates, ups, downs = ([each.matrix for each in packed] for packed in self._packed)
        # The first matmul's input is always copied, to sort its rows by expert.
        width = experts[0].gate.columns
        row_bytes = max(
            round_up(width, GROUP_ALIGNMENT) * kernels.activation_dtype.itemsize,
            *map(library.prepared_row_bytes, gates + ups + downs),
        )
        self._matrices = ExpertMatrices(gates, ups, downs, per_token, epilogue, row_bytes)
        kernels.reserve_scratch(library.experts_scratch_bytes(self._matrices, kernels.max_rows))

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, out: Tensor) -> None:
        self._library.fused_experts(
            self._matrices, rows(x), rows(expert_ids), rows(expert_weights), rows(out)
        )
