"""Calls every tuned CUDA operation, in the shapes of real models.

The tensors hold no data. A new kernel or weight format gets its calls here.
"""

from dataclasses import replace

import torch

from plimsoll_shard.kernels.attention import Fp8Cache, HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.cuda.kernels import CudaKernels
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.kernels.routing import SoftmaxTopK
from plimsoll_shard.kernels.sampling import Sample
from tests.cuda.meta_weights import META, matrix, skip_loading

STEP_ROWS = 2048
ROW_COUNTS = 1, 4, 16, 31, 200, STEP_ROWS
EXPERT_FORMATS = [(), ("gptq", 128, True), ("fp8", 128), ("nvfp4", 16), ("mxfp4", 32)]
FORMATS = [*EXPERT_FORMATS, ("int4", 32), ("int8",)]
# The heads, whether they have norms, and whether they are rotated.
ATTENTIONS = [
    (Heads(32, 8, 128, 128**-0.5), False, True),  # Llama 3
    (Heads(9, 3, 64, 1 / 8), False, True),  # SmolLM2
    (Heads(28, 4, 128, 128**-0.5, window=4096), True, True),  # Qwen's grouping and norms
    (Heads(8, 4, 256, 1 / 16, window=1024), True, True),  # Gemma 3 4B
    (Heads(4, 1, 256, 1 / 16), True, True),  # Gemma 3 1B, in its layers without a window
    # The fallback rotates them itself.
    (Heads(8, 4, 256, 1 / 16, window=4096, softcap=50), False, False),  # Gemma 2
    (Heads(32, 32, 80, 80**-0.5), False, False),  # Phi-2
]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def launch_everything(gpu, dtype):
    kernels = CudaKernels(dtype, META, STEP_ROWS, gpu)
    with skip_loading():
        for launch in _launch_row_kernels, _launch_mlps, _launch_experts, _launch_attention:
            launch(kernels)
    assert not kernels.untuned


def _launch_row_kernels(kernels):
    ids, residual, x = empty(4, dtype=torch.int32), empty(4, 4096), _activations(kernels, 4, 4096)
    kernels.build(Embedding, matrix(128256, 4096))(ids, residual)
    kernels.build(RotaryAngles, torch.ones(128), 1)(ids, empty(4, 256))
    kernels.build(AddRmsNorm, torch.ones(4096), 1e-5)(residual, x, x)
    for source in residual, x:
        kernels.build(RmsNorm, torch.ones(4096), 1e-5)(source, x)
    masks = empty(2, 16032, dtype=torch.uint8)
    kernels.build(Sample)(empty(4, 128256), empty(4, 7), masks, ids)


def _launch_mlps(kernels):
    for width, inner, activation in (4096, 14336, "silu"), (2560, 10240, "gelu_tanh"):
        gated = kernels.build(GatedLinear, matrix(inner, width), matrix(inner, width), activation)
        gated(_activations(kernels, 4, width), _activations(kernels, 4, inner))
    matrices = [matrix(4096, 14336, *each) for each in FORMATS]
    matrices.append(replace(matrix(4096, 14336, "gptq", 128), bias=torch.ones(4096)))
    for linear in (kernels.build(Linear, each) for each in matrices):
        for rows in ROW_COUNTS:
            linear(_activations(kernels, rows, 14336), _activations(kernels, rows, 4096))


def _launch_experts(kernels):
    route = kernels.build(SoftmaxTopK, True)
    for each in EXPERT_FORMATS:
        expert = Expert(*[matrix(4096, 4096, *each)] * 3)
        experts = kernels.build(FusedExperts, [expert] * 8, "silu", 2)
        for rows in ROW_COUNTS:
            x, ids = _activations(kernels, rows, 4096), empty(rows, 2, dtype=torch.int32)
            route(_activations(kernels, rows, 8), ids, empty(rows, 2))
            experts(x, ids, empty(rows, 2), x)


def _launch_attention(kernels):
    usual = [(*each, None) for each in ATTENTIONS]
    in_8_bits = [(*ATTENTIONS[0], torch.float8_e4m3fn), (*ATTENTIONS[3], torch.float8_e5m2)]
    for heads, has_norms, is_rotated, cache_dtype in usual + in_8_bits:
        fp8 = cache_dtype and Fp8Cache(cache_dtype, torch.ones(2, heads.kv))
        norms = HeadNorms(torch.ones(heads.size), torch.ones(heads.size), 1e-6)
        attend = kernels.build(PagedAttention, heads, norms if has_norms else None, fp8)
        cache = PagedCache(
            empty(1000, 2**21, dtype=torch.uint8),
            empty(5, 257, 256, dtype=torch.int32),
            empty(heads.kv, 2, dtype=torch.int32),
        )
        for rows in 1, STEP_ROWS:
            by_row = empty(rows, dtype=torch.int32)
            batch = Batch(rows, empty(1, 3, dtype=torch.int32), by_row, by_row, by_row, [cache])
            qkv = _activations(kernels, rows, (heads.queries + 2 * heads.kv) * heads.size)
            out = _activations(kernels, rows, heads.queries * heads.size)
            kernels.plan_step(batch)
            attend(qkv, empty(rows, heads.size) if is_rotated else None, batch, cache, out)


def _activations(kernels, rows, width):
    return empty(rows, width, dtype=kernels.dtype)
