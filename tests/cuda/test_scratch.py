"""The scratch memory that `plimsoll plan` counts for a layer is what its CUDA kernels reserve."""

import re
from dataclasses import replace

import pytest
import torch

from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.cuda.kernels import CudaKernels
from plimsoll_shard.kernels.cuda.packing import pack
from plimsoll_shard.layers.base import Layer, Resources, Shared
from plimsoll_shard.layers.rotary import Rotations
from plimsoll_shard.layers.vocabulary import VocabularyLayer
from plimsoll_shard.layers.workspace import Workspace
from plimsoll_shard.models import decoder  # noqa: F401 (it registers the layers)
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.experts import Experts, Routing
from plimsoll_shard.spec.layers.latent_attention import LatentAttention
from plimsoll_shard.spec.layers.mlp import UNGATED, Mlp
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.layers.recurrent import DeltaNet, Mamba2, ShortConvolution
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.quantization import (
    FP8,
    MXFP4,
    NVFP4,
    Code,
    QuantizationConfig,
    QuantizedFormat,
    Rule,
)
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.workspace import ElementBytes
from tests.cuda.gpus import GPUS
from tests.cuda.meta_weights import META, matrix, skip_loading

STEP_TOKENS = 2048
LAYERS = {
    "Llama 3 attention": Attention(
        hidden_size=4096, query_heads=32, kv_heads=8, head_size=128, rope=None
    ),
    "Gemma 3 attention": Attention(
        hidden_size=2560, query_heads=8, kv_heads=4, head_size=256, rope=None, window=1024
    ),
    "small heads": Attention(hidden_size=2048, query_heads=32, kv_heads=8, head_size=64, rope=None),
    "Llama 3 MLP": Mlp(hidden_size=4096, intermediate_size=14336),
    "small MLP": Mlp(hidden_size=1024, intermediate_size=3072),
    "Mixtral": Experts(
        hidden_size=4096, intermediate_size=14336, experts=8, routing=Routing(2, True)
    ),
    "small experts": Experts(
        hidden_size=2048, intermediate_size=768, experts=16, routing=Routing(8, True)
    ),
    "Gemma 4 attention": Attention(
        hidden_size=5376, query_heads=32, kv_heads=4, head_size=512, rope=None, values_are_keys=True
    ),
    "latent attention": LatentAttention(
        hidden_size=7168,
        heads=128,
        unrotated_size=128,
        value_size=128,
        rope=Rope(size=64, theta=1e4),
        is_rope_interleaved=True,
        scale=0.1,
        latent_norm=RmsNorm("latent", 512, 1e-6),
        query_norm=RmsNorm("query", 1536, 1e-6),
    ),
    "ungated MLP": Mlp(hidden_size=4096, intermediate_size=21504, projections=UNGATED),
    "latent experts": Experts(
        hidden_size=4096,
        intermediate_size=2560,
        experts=32,
        routing=Routing(22, True),
        namings=(("experts.{expert}", UNGATED),),
        latent_size=1024,
    ),
    "vocabulary": Vocabulary(vocab_size=128256, hidden_size=4096),
}
HEADS = {"hidden_size": 4096, "key_size": 128, "taps": 4, "epsilon": 1e-6}
# Without quantization or tensor cores, these need no scratch memory.
RECURRENT_LAYERS = {
    "delta net": DeltaNet(key_heads=16, value_heads=64, value_size=128, **HEADS),
    "Mamba-2": Mamba2(name="mixer", key_heads=8, value_heads=128, value_size=64, **HEADS),
    "short convolution": ShortConvolution(hidden_size=2048, taps=3),
}
FORMATS = {
    "floats": None,
    "int8": QuantizedFormat(Code.INT8),
    "activation order": QuantizedFormat(Code.INT4, 128, is_reordered=True),
    "small groups": QuantizedFormat(Code.INT4, 16),
}


class MetaLoader:
    def __init__(self, quantized):
        self._how = quantized and (
            quantized.code.value,
            quantized.group_size,
            quantized.is_reordered,
        )

    def matrix(self, scope, weight, expert=0):
        how = self._how if self._how and weight.is_quantizable else ()
        return matrix(len(weight.rows), len(weight.columns), *how)

    def vector(self, scope, weight):
        return torch.ones(weight.own_shape)


def reserved_and_declared(spec, gpu, dtype, rank, quantized=None):
    kernels = CudaKernels(dtype, META, STEP_TOKENS, GPUS[gpu])
    workspace = Workspace(kernels)
    shared = Shared(
        rank, Group(META), kernels, MetaLoader(quantized), workspace, Rotations(kernels, workspace)
    )
    with skip_loading():
        if isinstance(spec, Vocabulary):
            VocabularyLayer(spec, shared)
        else:
            Layer.build(spec, Resources(spec, "", shared))
    quantization = QuantizationConfig(rules=(Rule(re.compile(""), quantized),))
    sizes = ElementBytes(*[dtype.itemsize] * 3, on_gpu=True, quantization=quantization)
    return len(kernels.scratch.bytes), spec.scratch_bytes(rank, STEP_TOKENS, sizes)


@pytest.mark.parametrize("rank", [Rank(0, 1), Rank(1, 2)], ids=["one shard", "two shards"])
@pytest.mark.parametrize("quantized", FORMATS)
@pytest.mark.parametrize("layer", LAYERS | RECURRENT_LAYERS)
def test_the_spec_declares_what_an_h100_reserves(layer, quantized, rank):
    reserved, declared = reserved_and_declared(
        (LAYERS | RECURRENT_LAYERS)[layer], "H100", torch.bfloat16, rank, FORMATS[quantized]
    )
    assert declared == pytest.approx(reserved, rel=0.03)


@pytest.mark.parametrize(("gpu", "dtype"), [("T4", torch.float32), ("L4", torch.bfloat16)], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_smaller_card_reserves_no_more(layer, gpu, dtype):
    reserved, declared = reserved_and_declared(LAYERS[layer], gpu, dtype, Rank(0, 1))
    assert 0 < reserved < 1.01 * declared


@pytest.mark.parametrize("columns", [672, 960, 2368, 4096])
@pytest.mark.parametrize(
    ("layout", "quantized"),
    [
        ("fp8", FP8),
        ("fp8", replace(FP8, group_size=128)),
        ("nvfp4", NVFP4),
        ("mxfp4", MXFP4),
        ("int4", QuantizedFormat(Code.INT4, 32, scale_bytes=2)),
        ("gptq", QuantizedFormat(Code.INT4, 128, scale_bytes=2, has_zero_points=True)),
    ],
)
def test_a_gpu_holds_the_bytes_that_the_spec_counts(layout, quantized, columns):
    with skip_loading():
        packed = pack(
            [matrix(1024, columns, layout, quantized.group_size)], torch.half, META, GPUS["H100"]
        )
    tensors = filter(torch.is_tensor, [packed.weights, packed.permutations, *packed.quantization])
    counted = 1024 * quantized.row_bytes(range(columns), columns)
    assert counted == pytest.approx(sum(each.nbytes for each in tensors), rel=0.01)
