"""The experts of a mixture, as two grouped matmuls."""

from collections.abc import Sequence

from torch import Tensor

from plimsoll_shard.kernels.cpu._kernels import ExpertMatrices
from plimsoll_shard.kernels.cpu.arguments import rows
from plimsoll_shard.kernels.cpu.linear import gated_epilogue
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.spec.layers.mlp import Activation


class CpuFusedExperts(FusedExperts):
    is_capturable = True

    def __init__(
        self, kernels: Runtime, experts: Sequence[Expert], activation: Activation, per_token: int
    ) -> None:
        epilogue = gated_epilogue(activation)
        self._library = library = kernels.library
        self._gate_ups = [kernels.packer.pack(expert.gate, expert.up) for expert in experts]
        self._downs = [kernels.packer.pack(expert.down) for expert in experts]
        self._matrices = ExpertMatrices(
            [packed.matrix for packed in self._gate_ups],
            [packed.matrix for packed in self._downs],
            per_token,
            epilogue,
        )
        kernels.reserve_scratch(library.experts_scratch_bytes(self._matrices, kernels.max_rows))

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, out: Tensor) -> None:
        self._library.fused_experts(
            self._matrices, rows(x), rows(expert_ids), rows(expert_weights), rows(out)
        )
