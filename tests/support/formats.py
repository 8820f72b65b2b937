"""Checkpoints in the formats that store a row of codes for each output, rounded to nearest.

tests/compat runs the makers' own tools. A packer here takes a float matrix, and returns its tensors
by what their names add to the weight's, and the weights that those stand for.
"""

import json
import re
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support.checkpoints import edit_json
from tests.support.quantized import read_tensors, save_copy, save_quantized, to_words

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _block_maxima(weight, rows, columns):
    """0 is all rows, or all columns."""
    size = rows or len(weight), columns or weight.shape[1]
    return F.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0].clamp(min=1e-8)


def _spread(scales, weight, rows, columns):
    for dim, size in enumerate((rows, columns)):
        scales = scales[
            (slice(None),) * dim + (torch.arange(weight.shape[dim]) // (size or 2**31),)
        ]
    return scales.float()


def fp8(weight, rows, columns, suffix="_scale"):
    scales = _block_maxima(weight, rows, columns) / 448
    codes = (weight / (spread := _spread(scales, weight, rows, columns))).clamp(-448, 448).to(E4M3)
    return {"": codes, suffix: scales if rows else scales.view(())}, codes.float() * spread


def integers(
    weight, bits, group_size, is_packed=True, is_symmetric=True, reorders=False, dtype=None
):
    half, inputs = 2 ** (bits - 1), weight.shape[1]
    order = torch.arange(inputs)
    if reorders:
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
    groups = order // (group_size or inputs)
    scales = (_block_maxima(weight[:, order.argsort()], 1, group_size) / (half - 1)).to(dtype)
    zeros = torch.zeros_like(scales) if is_symmetric else torch.randint_like(scales, -1, 2)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(-half, half - 1)
    tensors = {"": codes.char(), "_scale": scales, "_zero_point": zeros.char()}
    if is_packed:
        tensors = {"_packed": to_words(codes.int() + half, bits), "_scale": scales}
        tensors["_shape"] = torch.tensor(weight.shape)
        if not is_symmetric:
            tensors["_zero_point"] = to_words(zeros.int().T + half, bits).T
    if reorders:
        tensors["_g_idx"] = groups.int()
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].float()


def _fp4(weight, scales):
    spread = scales.repeat_interleave(weight.shape[1] // scales.shape[1], dim=1)
    codes = torch.bucketize((weight / spread).abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    rounded = E2M1[codes] * weight.sign() * spread
    codes = (codes + 8 * (weight < 0)).byte()
    return codes[:, ::2] | codes[:, 1::2] << 4, rounded


def nvfp4(weight, is_modelopt):
    overall = weight.abs().max() / (6 * 448)
    scales = (_block_maxima(weight, 1, 16) / 6 / overall).clamp(2**-9, 448).to(E4M3)
    codes, rounded = _fp4(weight, scales.float() * overall)
    if is_modelopt:
        return {"": codes, "_scale": scales, "_scale_2": overall}, rounded
    return {"_packed": codes, "_scale": scales, "_global_scale": 1 / overall[None]}, rounded


def mxfp4(weight, in_blocks=False):
    exponents = (_block_maxima(weight, 1, 32) / 6).log2().ceil()
    (codes, rounded), scales = _fp4(weight, 2**exponents), (exponents + 127).byte()
    if in_blocks:
        return {"_blocks": codes.unflatten(1, (-1, 16)), "_scales": scales}, rounded
    return {"_packed": codes, "_scale": scales}, rounded


def compressed(stored, ignore=(), targets=None, **weights):
    """A config of compressed-tensors. `targets` gives other weights to some layers."""
    schemes = {"Linear": weights} | (targets or {})
    groups = {target: {"targets": [target], "weights": each} for target, each in schemes.items()}
    ignore = ["lm_head", *ignore]
    return {"quant_method": "compressed-tensors", "format": stored, "ignore": ignore} | {
        "config_groups": groups
    }


def _modelopt(algorithm, **others):
    return {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head"], **others}}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP4, FP8 = {"type": "float", "num_bits": 4}, {"type": "float", "num_bits": 8}
# Each has its settings, and packers by a pattern of the layer's name. The first match applies.
FORMATS = {
    "fp8 by tensor": ({"quant_method": "fp8"}, {"": partial(fp8, rows=0, columns=0)}),
    "fp8 by channel": (
        compressed("float-quantized", **FP8, strategy="channel"),
        {"": partial(fp8, rows=1, columns=0)},
    ),
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"": partial(fp8, rows=128, columns=128, suffix="_scale_inv")},
    ),
    "int8 by channel": (
        compressed("int-quantized", strategy="channel"),
        {"": partial(integers, bits=8, group_size=0, is_packed=False)},
    ),
    "int8 packed": (
        compressed("pack-quantized", **INT4 | {"num_bits": 8, "group_size": 64}),
        {"": partial(integers, bits=8, group_size=64)},
    ),
    "int4 packed": (
        compressed("pack-quantized", **INT4),
        {"": partial(integers, bits=4, group_size=32)},
    ),
    "int4 asymmetric in activation order": (
        compressed("pack-quantized", **INT4, symmetric=False, actorder="group"),
        {"": partial(integers, bits=4, group_size=32, is_symmetric=False, reorders=True)},
    ),
    "nvfp4": (_modelopt("NVFP4"), {"": partial(nvfp4, is_modelopt=True)}),
    "mxfp4": (compressed("mxfp4-pack-quantized", **FP4, group_size=32), {"": mxfp4}),
    "mixed": (
        compressed(
            "mixed-precision",
            ignore=["model.layers.0.self_attn.k_proj", r"re:.*experts\.1\."],
            targets={"re:.*(v|up)_proj": INT4 | {"symmetric": False}},
            **FP4 | {"strategy": "tensor_group", "group_size": 16},
        ),
        {
            r"0\.self_attn\.k_proj|experts\.1\.": None,
            "(v|up)_proj": partial(
                integers, bits=4, group_size=32, is_symmetric=False, is_packed=False
            ),
            "": partial(nvfp4, is_modelopt=False),
        },
    ),
}
# GPTQ and AWQ, as `save_quantized` takes them.
GROUPED = {"gptq": {"group_size": 64}, "awq": {"method": "awq", "group_size": 64}}


def save_format(source, folder, name, twin=None):
    if name in GROUPED:
        return save_quantized(source, folder, twin=twin, **GROUPED[name])
    return save_packed(source, folder, *FORMATS[name], twin)


def save_packed(source, folder, settings, packers, twin=None):
    """`twin` gets the same rounded weights, in float32."""
    packed, rounded = read_tensors(source), {}
    for name, weight in list(packed.items()):
        pack = next(packer for pattern, packer in packers.items() if re.search(pattern, name))
        if not (pack and re.search(r"(_proj\w*(?<!_bias)|\.w\d)(\.weight)?$", name)):
            continue
        if getattr(pack, "func", None) is integers:  # compressed-tensors keeps the model's dtype
            pack = partial(pack, dtype=weight.dtype)
        experts = [pack(each.float()) for each in packed.pop(name).view(-1, *weight.shape[-2:])]
        for suffix in experts[0][0]:
            stacked = torch.stack([tensors[suffix] for tensors, _ in experts])
            packed[name + suffix] = stacked if weight.dim() == 3 else stacked[0]
        if twin:
            rounded[name] = torch.stack([each for _, each in experts]).view_as(weight)
    if twin:
        save_copy(source, twin, read_tensors(source) | rounded)
    save_copy(source, folder, packed)
    if "quantization" in settings:
        Path(folder, "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        edit_json(Path(folder, "config.json"), quantization_config=settings)
    return Path(folder)
