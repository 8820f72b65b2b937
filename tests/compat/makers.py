"""Quantizes a checkpoint with the makers' own tools. Run it with those on PYTHONPATH.

    python makers.py SOURCE OUT RECIPE...

For each recipe it writes OUT/RECIPE/packed, and beside it `twin`: the saved tensors, dequantized to
float32 by the same library. With OUT/texts.json, a list of token lists, it also writes
`perplexity`, from the tool's own quantized model.
"""

import copy
import json
import math
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ROUTERS = ["lm_head", r"re:.*\.gate$"]
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
LLM_COMPRESSOR = {
    "fp8-tensor": {"scheme": "FP8", "kv_cache_scheme": FP8 | {"strategy": "tensor"}},
    "fp8-channel": {"scheme": "FP8_DYNAMIC"},
    "fp8-block": {"weights": FP8 | {"strategy": "block", "block_structure": [128, 128]}},
    "w8a8": {"scheme": "W8A8"},
    "w8a16": {"weights": INT4 | {"num_bits": 8}},
    "w4a16": {"weights": INT4},
    "w4a16-asymmetric": {"weights": INT4 | {"symmetric": False}},
    "nvfp4": {"scheme": "NVFP4A16"},
    "mxfp4": {"scheme": "MXFP4A16"},
    "mxfp8": {"scheme": "MXFP8A16"},
    "mixed": {
        "config_groups": {
            "most": {"targets": ["Linear"], "weights": INT4},
            "some": {"targets": ["re:.*(v|up)_proj$"], "weights": FP8 | {"strategy": "channel"}},
        },
        "ignore": [*ROUTERS, "model.layers.0.self_attn.k_proj"],
    },
}
MODELOPT = {
    "modelopt-fp8": "FP8_DEFAULT_CFG",
    "modelopt-fp8-channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "modelopt-fp8-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "modelopt-nvfp4": "NVFP4_DEFAULT_CFG",
    "modelopt-mxfp4": "MXFP4_DEFAULT_CFG",
    "modelopt-mxfp8": "MXFP8_DEFAULT_CFG",
}


def read_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def save_twin(source, twin, tensors):
    shutil.copytree(source, twin, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({k: v.contiguous() for k, v in tensors.items()}, twin / "model.safetensors")


def dequantized(packed, dequantize):
    """`dequantize` gets a layer's name, and its tensors by the last part of their names."""
    tensors = read_tensors(packed)
    for name in [x.removesuffix(".weight_scale") for x in tensors if x.endswith(".weight_scale")]:
        own = {
            x.rpartition(".")[2]: tensors.pop(x) for x in list(tensors) if x.startswith(f"{name}.")
        }
        tensors[f"{name}.weight"] = dequantize(name, own)
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale")}


def with_llm_compressor(recipe, model, samples, packed):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4 import base as fp4
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_targets
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    settings = {"ignore": ROUTERS} | LLM_COMPRESSOR[recipe]
    if weights := settings.pop("weights", None):
        settings["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights}}
    data = torch.utils.data.DataLoader([{"input_ids": torch.tensor(x)} for x in samples])
    modifier, tokenizer = QuantizationModifier(**settings), AutoTokenizer.from_pretrained(packed)
    oneshot(model, recipe=modifier, dataset=data, processor=tokenizer)
    yield
    model.save_pretrained(packed, save_compressed=True)
    saved = json.loads((packed / "config.json").read_text())["quantization_config"]
    groups = QuantizationConfig.model_validate(saved).config_groups.values()
    schemes = {target: scheme for scheme in groups for target in scheme.targets}

    def dequantize(name, own):
        scheme = schemes[match_targets(name, torch.nn.Linear(1, 1), schemes)[0]]
        if own["weight_scale"].itemsize > 1:
            own["weight_scale"] = own["weight_scale"].float()
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        return compressor.decompress(own, scheme)["weight"].float()

    # It would round NVFP4's weights to bfloat16.
    in_float32 = partial(fp4.unpack_fp4_from_uint8, dtype=torch.float32)
    with patch.object(fp4, "unpack_fp4_from_uint8", in_float32):
        yield dequantized(packed, dequantize)


def with_modelopt(recipe, model, samples, packed):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    settings = copy.deepcopy(getattr(mtq, MODELOPT[recipe]))
    if recipe == "modelopt-fp8":
        settings["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    mtq.quantize(model, settings, lambda model: [model(torch.tensor([x])) for x in samples])
    yield
    export_hf_checkpoint(model, export_dir=packed)

    def dequantize(name, own):
        codes, scale = own["weight"], own["weight_scale"]
        shape = torch.Size((len(codes), codes.shape[1] * (2 if "fp4" in recipe else 1)))
        kind, arguments = {
            "fp8": (qtensor.FP8QTensor, {}),
            "fp8-channel": (qtensor.FP8QTensor, {"scale": scale.view(-1, 1)}),
            "fp8-block": (qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}),
            "nvfp4": (qtensor.NVFP4QTensor, {"block_sizes": {-1: 16}}),
            "mxfp4": (qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}),
            "mxfp8": (qtensor.MXFP8QTensor, {}),
        }[recipe.removeprefix("modelopt-")]
        if scale.dim() == 4:
            scale = scale[:, 0, :, 0]
        scales = {"scale": scale, "double_scale": own.get("weight_scale_2")}
        return kind(shape, torch.float32, codes).dequantize(torch.float32, **scales | arguments)

    yield dequantized(packed, dequantize)


def with_transformers(recipe, source, packed):
    """Its quantizers need a GPU, so this calls their conversions. Experts stay stacked."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers import FineGrainedFP8Config, Mxfp4Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = AutoModelForCausalLM.from_pretrained(source)
    settings = FineGrainedFP8Config() if recipe == "transformers-fp8" else Mxfp4Config()
    quantizer, tensors = SimpleNamespace(quantization_config=settings), model.state_dict()
    twin = dict(tensors)
    for name, weight in twin.items():
        if recipe == "transformers-fp8" and "_proj" in name:
            tensors |= (own := Fp8Quantize(quantizer)._quantize_one(name, weight))
            if len(own) == 2:
                twin[name] = Fp8Dequantize(quantizer)._dequantize_one(*own.values())
        elif ".experts." in name:
            codes, scales = MXFP4QTensor.quantize(tensors.pop(name), block_size=32)
            blocks = codes._quantized_data.view(*weight.shape[:2], -1, 16)
            own = blocks, scales.view(blocks.shape[:3])
            tensors |= dict(zip((f"{name}_blocks", f"{name}_scales"), own, strict=True))
            twin[name] = convert_moe_packed_tensors(*own, dtype=torch.float32).mT
    model.config.quantization_config = settings
    model.config.save_pretrained(packed)
    save_file(tensors, packed / "model.safetensors")
    return twin


@torch.no_grad()
def perplexity(model, texts):
    tokens = [torch.tensor([text]) for text in texts]
    total = sum(float(model(x, labels=x).loss) * (x.shape[1] - 1) for x in tokens)
    return math.exp(total / sum(len(text) - 1 for text in texts))


def quantize(source, out, recipe):
    packed, texts = out / recipe / "packed", out / "texts.json"
    shutil.copytree(source, packed, ignore=shutil.ignore_patterns("*.safetensors*"))
    if recipe.startswith("transformers"):
        return save_twin(source, out / recipe / "twin", with_transformers(recipe, source, packed))
    model = AutoModelForCausalLM.from_pretrained(source)
    samples = torch.randint(model.config.vocab_size, (4, 64)).tolist()
    if texts.exists():
        samples = json.loads(texts.read_text())
    tool = with_modelopt if recipe in MODELOPT else with_llm_compressor
    steps = tool(recipe, model, samples, packed)
    next(steps)
    if texts.exists():
        (out / recipe / "perplexity").write_text(str(perplexity(model, samples)))
    return save_twin(source, out / recipe / "twin", next(steps))


if __name__ == "__main__":
    torch.manual_seed(0)
    for recipe in sys.argv[3:]:
        quantize(Path(sys.argv[1]), Path(sys.argv[2]), recipe)
