"""The table of tuned operations, and what they share on one GPU."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from plimsoll_shard.kernels.attention import PagedAttention
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.cuda.attention import CudaPagedAttention
from plimsoll_shard.kernels.cuda.attention_plan import AttentionPlan, Tiling
from plimsoll_shard.kernels.cuda.embedding import CudaEmbedding
from plimsoll_shard.kernels.cuda.experts import CudaFusedExperts
from plimsoll_shard.kernels.cuda.linear import CudaGatedLinear, CudaLinear
from plimsoll_shard.kernels.cuda.norm import CudaAddRmsNorm, CudaRmsNorm
from plimsoll_shard.kernels.cuda.rotary import CudaRotaryAngles
from plimsoll_shard.kernels.cuda.routing import CudaSoftmaxTopK
from plimsoll_shard.kernels.cuda.sampling import CudaSample
from plimsoll_shard.kernels.cuda.scratch import ScratchMemory
from plimsoll_shard.kernels.cuda.tiles import Gpu
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.experts import FusedExperts
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.kernels.routing import SoftmaxTopK
from plimsoll_shard.kernels.sampling import Sample


class CudaKernels(Kernels):
    name = "cuda"
    tuned: ClassVar[Mapping[Any, Any]] = {
        AddRmsNorm: CudaAddRmsNorm,
        Embedding: CudaEmbedding,
        FusedExperts: CudaFusedExperts,
        GatedLinear: CudaGatedLinear,
        Linear: CudaLinear,
        PagedAttention: CudaPagedAttention,
        RmsNorm: CudaRmsNorm,
        RotaryAngles: CudaRotaryAngles,
        Sample: CudaSample,
        SoftmaxTopK: CudaSoftmaxTopK,
    }

    def __init__(self, dtype: torch.dtype, device: torch.device, max_rows: int, gpu: Gpu) -> None:
        super().__init__(dtype, device, max_rows)
        # A layer's output is what the ranks all-reduce, and float32 would double that traffic.
        self.output_dtype = dtype
        self.gpu = gpu
        self.scratch = ScratchMemory(device)
        self._attention_plans: dict[Tiling, AttentionPlan] = {}

    def attention_plan(self, tiling: Tiling) -> AttentionPlan:
        """Layers with the same tiling share one plan, which `plan_step` fills for each step."""
        if tiling not in self._attention_plans:
            self._attention_plans[tiling] = AttentionPlan(tiling, self.max_rows, self.device)
        return self._attention_plans[tiling]

    def plan_step(self, batch: Batch) -> None:
        for plan in self._attention_plans.values():
            plan.compute(batch)
