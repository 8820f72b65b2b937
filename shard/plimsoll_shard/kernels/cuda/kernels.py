"""The table of tuned operations, and what they share on one GPU."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from plimsoll_shard.kernels.attention import PagedAttention
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.convolution import CausalConvolution
from plimsoll_shard.kernels.cuda.attention import CudaPagedAttention
from plimsoll_shard.kernels.cuda.attention_plan import AttentionPlan, Tiling
from plimsoll_shard.kernels.cuda.convolution import CudaCausalConvolution
from plimsoll_shard.kernels.cuda.cublas import Cublas
from plimsoll_shard.kernels.cuda.elementwise import CudaGatedMultiply, CudaScaledAdd
from plimsoll_shard.kernels.cuda.embedding import CudaEmbedding
from plimsoll_shard.kernels.cuda.experts import CudaFusedExperts
from plimsoll_shard.kernels.cuda.linear import (
    CudaFloat32Linear,
    CudaGatedLinear,
    CudaHeadwiseLinear,
    CudaLinear,
)
from plimsoll_shard.kernels.cuda.lora import CudaAdapterRows, CudaLora
from plimsoll_shard.kernels.cuda.matmul_tiles import PARTIAL_SUMS, SPLIT_PROGRAMS
from plimsoll_shard.kernels.cuda.norm import CudaAddRmsNorm, CudaRmsNorm, CudaSplitRmsNorm
from plimsoll_shard.kernels.cuda.recurrence import CudaGatedDeltaRule, CudaSelectiveScan
from plimsoll_shard.kernels.cuda.rotary import CudaRotaryAngles
from plimsoll_shard.kernels.cuda.routing import CudaTopK
from plimsoll_shard.kernels.cuda.sampling import CudaSample
from plimsoll_shard.kernels.cuda.scratch import ScratchMemory
from plimsoll_shard.kernels.cuda.span_tiles import SpanTiles
from plimsoll_shard.kernels.cuda.tiles import Gpu
from plimsoll_shard.kernels.elementwise import GatedMultiply, ScaledAdd
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.experts import FusedExperts
from plimsoll_shard.kernels.linear import Float32Linear, GatedLinear, HeadwiseLinear, Linear
from plimsoll_shard.kernels.lora import AdapterRows, Lora
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm, SplitRmsNorm
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.kernels.recurrence import GatedDeltaRule, SelectiveScan
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.kernels.routing import TopK
from plimsoll_shard.kernels.sampling import Sample
from plimsoll_shard.spec.layers.recurrent import CHUNK_TOKENS


class CudaKernels(Kernels):
    name = "cuda"
    is_compared = True
    tuned: ClassVar[Mapping[Any, Any]] = {
        AdapterRows: CudaAdapterRows,
        AddRmsNorm: CudaAddRmsNorm,
        CausalConvolution: CudaCausalConvolution,
        Embedding: CudaEmbedding,
        Float32Linear: CudaFloat32Linear,
        FusedExperts: CudaFusedExperts,
        GatedDeltaRule: CudaGatedDeltaRule,
        GatedLinear: CudaGatedLinear,
        GatedMultiply: CudaGatedMultiply,
        HeadwiseLinear: CudaHeadwiseLinear,
        Linear: CudaLinear,
        Lora: CudaLora,
        PagedAttention: CudaPagedAttention,
        RmsNorm: CudaRmsNorm,
        RotaryAngles: CudaRotaryAngles,
        Sample: CudaSample,
        ScaledAdd: CudaScaledAdd,
        SelectiveScan: CudaSelectiveScan,
        SplitRmsNorm: CudaSplitRmsNorm,
        TopK: CudaTopK,
    }

    def __init__(self, dtype: torch.dtype, device: torch.device, max_rows: int, gpu: Gpu) -> None:
        super().__init__(dtype, device, max_rows)
        # A layer's output is what the ranks all-reduce, and float32 would double that traffic.
        self.output_dtype = dtype
        self.gpu = gpu
        self.cublas = Cublas()
        self.scratch = ScratchMemory(device)
        self._attention_plans: dict[Tiling, AttentionPlan] = {}
        self._state_tiles: SpanTiles | None = None

    @cached_property
    def split_k_buffers(self) -> tuple[Tensor, Tensor]:
        """Partial sums, and for each tile a count of its finished parts, 0 between calls."""
        sms, device = self.gpu.sm_count, self.device
        arrivals = torch.zeros(SPLIT_PROGRAMS * sms, dtype=torch.int32, device=device)
        return torch.empty(PARTIAL_SUMS * sms, device=device), arrivals

    def attention_plan(self, tiling: Tiling) -> AttentionPlan:
        """Layers with the same tiling share one plan, which `plan_step` fills for each step."""
        if tiling not in self._attention_plans:
            self._attention_plans[tiling] = AttentionPlan(tiling, self.max_rows, self.device)
        return self._attention_plans[tiling]

    def state_tiles(self) -> SpanTiles:
        """The operations that keep a state share these, which `plan_step` fills too."""
        if self._state_tiles is None:
            self._state_tiles = SpanTiles(CHUNK_TOKENS, self.max_rows, self.device)
        return self._state_tiles

    def plan_step(self, batch: Batch) -> None:
        for plan in self._attention_plans.values():
            plan.compute(batch)
        if self._state_tiles:
            self._state_tiles.compute(batch)
