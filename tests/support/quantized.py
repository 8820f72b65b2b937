"""Quantized copies of a checkpoint. tests/compat holds these packers to the makers' own."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json


def round_to_groups(weight, bits, groups):
    """Return the codes, and the float16 scales and the zero points of each row's groups."""
    top, weight = 2**bits - 1, weight.float()
    blank, index = torch.zeros(len(weight), int(groups.max()) + 1), groups.expand_as(weight)
    low, high = (blank.scatter_reduce(1, index, weight, how) for how in ("amin", "amax"))
    scales = ((high - low) / (top - 1)).clamp(min=1e-4).half()
    # Not 0, which the first GPTQ packer could not store.
    zeros = (-low / scales).round().clamp(1, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes.int(), scales, zeros.int()


def to_words(fields, bits, order=None):
    fields = fields.unflatten(1, (-1, 32 // bits))
    fields = fields if order is None else fields[:, :, order]
    return (fields << torch.arange(0, 32, bits, dtype=torch.int32)).sum(2).int()


def pack(method, bits, group_size, codes, scales, zeros, groups):
    """One layer's tensors, by the last part of their names."""
    if method == "awq":
        qweight, qzeros = (to_words(x.T, bits, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
    qzeros = to_words((zeros.T - int(method == "gptq")) % 2**bits, bits)
    qweight = to_words(codes, bits).T
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}


def save_quantized(
    source,
    folder,
    method="gptq",
    bits=4,
    group_size=128,
    reorders=False,
    twin=None,
    pack=pack,
    dynamic=None,
):
    """`method` is gptq, gptq_v2 or awq. `twin` gets the same rounded weights, in float32.

    `dynamic` is GPTQModel's: by a pattern, other settings for some layers.
    """
    tensors = read_tensors(source)
    packed, rounded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        is_kept = name.endswith(".gate.weight") or "vision_tower" in name
        if ".layers." not in name or weight.dim() != 2 or is_kept:
            continue
        rule = next((key for key in dynamic or () if re.match(key[2:], name)), "")
        if rule.startswith("-:"):
            continue
        own = {"bits": bits, "group_size": group_size, "desc_act": reorders}
        own_bits, size, is_reordered = (own | (dynamic[rule] if rule else {})).values()
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (inputs if size == -1 else size)
        if is_reordered:  # alike for matrices that share an input, as calibration would have it
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
        codes, scales, zeros = round_to_groups(weight, own_bits, groups)
        del packed[name]
        for part, tensor in pack(method, own_bits, size, codes, scales, zeros, groups).items():
            packed[name.removesuffix("weight") + part] = tensor.contiguous()
        if twin:
            rounded[name] = (codes - zeros[:, groups]) * scales[:, groups].float()

    settings = {"quant_method": method.removesuffix("_v2"), "bits": bits, "group_size": group_size}
    settings["dynamic"] = dynamic
    if method == "awq":
        settings |= {"version": "gemm", "zero_point": True}
    else:
        settings |= {"checkpoint_format": method, "desc_act": reorders, "sym": False}
    if twin:
        save_copy(source, twin, rounded)
    edit_json(save_copy(source, folder, packed) / "config.json", quantization_config=settings)
    return Path(folder)


def read_tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def save_copy(source, folder, tensors):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(
        {k: v.contiguous() for k, v in tensors.items()},
        Path(folder, "model.safetensors"),
        {"format": "pt"},
    )
    return Path(folder)
