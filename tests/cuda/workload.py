"""Calls every tuned CUDA operation, in the shapes of real models.

The tensors hold no data. A new kernel or weight format gets its calls here.
"""

from dataclasses import replace
from typing import NamedTuple, get_args

import torch

from plimsoll_launcher.gpu_check.random_adapters import random_updates
from plimsoll_shard.kernels.attention import Fp8Cache, HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.convolution import CausalConvolution
from plimsoll_shard.kernels.cuda.kernels import CudaKernels
from plimsoll_shard.kernels.elementwise import GatedMultiply, ScaledAdd
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.kernels.linear import GatedLinear, HeadwiseLinear, Linear
from plimsoll_shard.kernels.lora import AdapterRows, Lora
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm, SplitRmsNorm
from plimsoll_shard.kernels.recurrence import GatedDeltaRule, SelectiveScan, StateHeads
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.kernels.routing import TopK
from plimsoll_shard.kernels.sampling import Sample
from plimsoll_shard.spec.layers.experts import Routing
from plimsoll_shard.spec.layers.mlp import Activation
from tests.cuda.meta_weights import META, matrix, skip_loading

STEP_ROWS = 2048
ROW_COUNTS = 1, 16, 31, 64, 128, 200, 512, STEP_ROWS
EXPERT_FORMATS = [(), ("gptq", 128, True), ("w8a8", 128), ("nvfp4", 16), ("mxfp4", 32)]
FORMATS = [*EXPERT_FORMATS, ("int4", 32), ("int8",), ("w8a8",)]
LLAMA = Heads(32, 8, 128, 128**-0.5)
GEMMA3 = Heads(8, 4, 256, 1 / 16, window=1024)
GEMMA4 = Heads(32, 4, 512, 1, kv_projections=1)
DEEPSEEK = Heads(128, 1, 576, 0.1, kv_projections=1, latent_size=512)


class Attention(NamedTuple):
    heads: Heads
    rotated: int  # of a head's channels
    has_norms: bool = False
    cache_dtype: torch.dtype | None = None
    has_sinks: bool = False


ATTENTIONS = [
    Attention(LLAMA, 128),
    Attention(Heads(9, 3, 64, 1 / 8), 64),  # SmolLM2
    Attention(Heads(28, 4, 128, 128**-0.5, window=4096), 128, True),  # Qwen's grouping and norms
    Attention(GEMMA3, 256, True),  # 4B
    Attention(Heads(4, 1, 256, 1 / 16), 256, True),  # Gemma 3 1B, in its layers without a window
    # The fallback rotates them itself.
    Attention(Heads(8, 4, 256, 1 / 16, window=4096, softcap=50), 0),  # Gemma 2
    Attention(Heads(32, 32, 80, 80**-0.5), 0),  # Phi-2
    Attention(LLAMA, 128, cache_dtype=torch.float8_e4m3fn),
    Attention(GEMMA3, 256, True, torch.float8_e5m2),
    # These three differ from one above only in the kernel that rotates, which is quick to compile.
    Attention(Heads(4, 1, 256, 1 / 16), 64, True),  # Qwen3.5's partial rotation
    Attention(Heads(4, 1, 256, 1 / 16, kv_projections=0), 256, True),  # Gemma 4's shared cache
    Attention(replace(LLAMA, query_scaling=(0.1, 16384)), 128),  # Ministral 3
    Attention(Heads(64, 8, 64, 1 / 8, window=128), 64, has_sinks=True),  # gpt-oss
    Attention(GEMMA4, 512, True),
    Attention(GEMMA4, 512, True, torch.float8_e4m3fn),
    Attention(DEEPSEEK, 64),
    Attention(DEEPSEEK, 64, cache_dtype=torch.float8_e4m3fn),
]
ROUTINGS = [
    (8, Routing(2, True)),
    (256, Routing(8, True, "sigmoid", 8, 4, 2.5)),  # DeepSeek V3
    (512, Routing(22, True, "sigmoid", scale=5)),  # Nemotron 3
]
RECURRENCES = [
    (GatedDeltaRule, StateHeads(16, 64, 128, 128, 24)),  # Qwen3.5
    (SelectiveScan, StateHeads(8, 256, 128, 64, 36)),  # Nemotron 3
    (SelectiveScan, StateHeads(8, 256, 256, 64, 40)),  # Nemotron-H
]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def launch_everything(gpu, dtype):
    kernels = CudaKernels(dtype, META, STEP_ROWS, gpu)
    with skip_loading():
        for launch in (
            _launch_row_kernels,
            _launch_mlps,
            _launch_lora,
            _launch_experts,
            _launch_attention,
            _launch_states,
        ):
            launch(kernels)
    assert not kernels.untuned


def _launch_row_kernels(kernels):
    ids, residual, x = empty(4, dtype=torch.int32), empty(4, 4096), _activations(kernels, 4, 4096)
    kernels.build(Embedding, matrix(128256, 4096))(ids, residual)
    kernels.build(RotaryAngles, torch.ones(128), 1)(ids, empty(4, 256))
    kernels.build(AddRmsNorm, torch.ones(4096), 1e-5)(residual, x, x)
    for source in residual, x:
        kernels.build(RmsNorm, torch.ones(4096), 1e-5)(source, x)
    kernels.build(RmsNorm, torch.ones(4096), 1e-5, 32)(x, x)
    split, mean_squares = kernels.build(SplitRmsNorm, torch.ones(4096), 1e-5, 8192), empty(4, 1)
    split.mean_square(x, mean_squares)
    split(x, mean_squares, x)
    for addend in residual, None:
        kernels.build(ScaledAdd, 0.5)(x, addend, residual)
    # Only the activation differs, so one dtype shows that each compiles.
    for activation in get_args(Activation) if kernels.dtype is torch.bfloat16 else ():
        kernels.build(GatedMultiply, activation)(x, x, x)
    kernels.build(GatedMultiply, "sigmoid")(_activations(kernels, 4, 1), x, x)
    masks = empty(2, 16032, dtype=torch.uint8)
    kernels.build(Sample)(empty(4, 128256), empty(4, 7), masks, ids)


def _launch_mlps(kernels):
    for width, inner, activation in (4096, 14336, "silu"), (2560, 10240, "gelu_tanh"):
        gated = kernels.build(GatedLinear, matrix(inner, width), matrix(inner, width), activation)
        gated(_activations(kernels, 4, width), _activations(kernels, 4, inner))
    ungated = kernels.build(GatedLinear, matrix(4096, 4096), None, "relu2")
    ungated(_activations(kernels, 4, 4096), _activations(kernels, 4, 4096))
    absorb = kernels.build(HeadwiseLinear, [matrix(512, 128)] * 2, 64)
    absorb(_activations(kernels, 4, 2 * 192), _activations(kernels, 4, 2 * 576))
    matrices = [matrix(4096, 14336, *each) for each in FORMATS]
    matrices.append(replace(matrix(4096, 14336, "gptq", 128), bias=torch.ones(4096)))
    for linear in (kernels.build(Linear, each) for each in matrices):
        for rows in ROW_COUNTS:
            linear(_activations(kernels, rows, 14336), _activations(kernels, rows, 4096))


def _launch_lora(kernels):
    lora = kernels.build(Lora, random_updates(4096, [4096, 1024, 1024], kernels.dtype))
    selected = kernels.build(AdapterRows, 4)
    for rows in 1, STEP_ROWS:
        selected(empty(rows, dtype=torch.int32))
        lora(_activations(kernels, rows, 4096), selected, _activations(kernels, rows, 6144))


def _launch_experts(kernels):
    for count, routing in ROUTINGS:
        vectors = [torch.ones(count)] * 2 if routing.scoring == "sigmoid" else []
        ids, weights = empty(4, routing.per_token, dtype=torch.int32), empty(4, routing.per_token)
        logits = empty(4, count) if vectors else _activations(kernels, 4, count)
        kernels.build(TopK, routing, *vectors)(logits, ids, weights)
    mixtures = [
        ([Expert(*[matrix(4096, 4096, *each)] * 3)] * 8, "silu", 2, ROW_COUNTS)
        for each in EXPERT_FORMATS
    ]
    biased = replace(matrix(2880, 2880, "mxfp4", 32), bias=torch.ones(2880))
    mixtures.append(([Expert(biased, biased, biased)] * 32, "clamped_swiglu", 4, (1, STEP_ROWS)))
    ungated = Expert(matrix(2688, 1024), None, matrix(1024, 2688))
    mixtures.append(([ungated] * 512, "relu2", 22, (1,)))
    for experts, activation, top_k, row_counts in mixtures:
        mixture = kernels.build(FusedExperts, experts, activation, top_k)
        for rows in row_counts:
            x = _activations(kernels, rows, experts[0].gate.columns)
            mixture(x, empty(rows, top_k, dtype=torch.int32), empty(rows, top_k), x)


def _launch_attention(kernels):
    for heads, rotated, has_norms, cache_dtype, has_sinks in ATTENTIONS:
        fp8 = cache_dtype and Fp8Cache(cache_dtype, torch.ones(2, heads.kv))
        weight, sinks = torch.ones(heads.size), torch.ones(heads.queries) if has_sinks else None
        norms = HeadNorms(weight, weight, 1e-6, heads is GEMMA4) if has_norms else None
        attend = kernels.build(PagedAttention, heads, norms, fp8, sinks)
        width = (heads.queries + heads.kv_projections * heads.kv) * heads.size
        for rows, batch, cache in _steps(kernels):
            qkv, rotation = _activations(kernels, rows, width), empty(rows, rotated)
            out = _activations(kernels, rows, heads.queries * heads.value_size)
            attend(qkv, rotation if rotated else None, batch, cache, out)


def _launch_states(kernels):
    # The inputs are slices of a wider buffer, whose rows are aligned only if the heads are many.
    for taps, has_silu, numbers in (4, True, 128), (3, False, 6):
        bias = torch.ones(8192) if has_silu else None
        convolve = kernels.build(CausalConvolution, torch.ones(taps, 8192), bias, has_silu)
        for rows, batch, cache in _steps(kernels):
            x = _activations(kernels, rows, 8192 + numbers)[:, :8192]
            convolve(x, batch, cache, _activations(kernels, rows, 8192))
    for definition, heads in RECURRENCES:
        vectors = [torch.ones(heads.values)] * (2 if definition is GatedDeltaRule else 3)
        scan, width = kernels.build(definition, heads, *vectors), heads.values * heads.value_size
        for rows, batch, cache in _steps(kernels):
            qkv = _activations(kernels, rows, 2 * heads.keys * heads.key_size + width)
            gates = _activations(kernels, rows, 2 * heads.values)
            scan(qkv, gates, batch, cache, _activations(kernels, rows, width))


def _steps(kernels):
    """A decode step and a prefill, each planned."""
    cache = PagedCache(
        empty(1000, 2**21, dtype=torch.uint8),
        empty(5, 257, 256, dtype=torch.int32),
        empty(300, 2, dtype=torch.int32),
    )
    for rows in 1, STEP_ROWS:
        by_row = empty(rows, dtype=torch.int32)
        batch = Batch(rows, empty(1, 3, dtype=torch.int32), by_row, by_row, by_row, [cache])
        kernels.plan_step(batch)
        yield rows, batch, cache


def _activations(kernels, rows, width):
    return empty(rows, width, dtype=kernels.dtype)
