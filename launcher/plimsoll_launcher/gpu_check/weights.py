"""Random weights in the shape of a Llama."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_proto.sizes import format_size

_STORED_BYTES = 2


def write_weights(folder: Path, scale: Scale) -> dict[str, str]:
    """Return each tensor's file. All layers hold the same numbers, which saves drawing billions."""
    size = _STORED_BYTES * (2 * scale.vocabulary_parameters + scale.layers * scale.layer_parameters)
    if shutil.disk_usage(folder).free < 1.05 * size:
        raise OSError(
            f"{folder} has no room for {format_size(size)} of weights. "
            "Set TMPDIR to a folder that has."
        )
    hidden, inner = scale.hidden_size, scale.intermediate_size
    kv = scale.kv_heads * scale.head_size
    torch.manual_seed(0)
    layer = {
        "input_layernorm": torch.ones(hidden),
        "self_attn.q_proj": _random(hidden, hidden),
        "self_attn.k_proj": _random(kv, hidden),
        "self_attn.v_proj": _random(kv, hidden),
        "self_attn.o_proj": _random(hidden, hidden),
        "post_attention_layernorm": torch.ones(hidden),
        "mlp.gate_proj": _random(inner, hidden),
        "mlp.up_proj": _random(inner, hidden),
        "mlp.down_proj": _random(hidden, inner),
    }
    vocabulary = _random(scale.vocab_size, hidden)
    files = {
        "embedding": {"model.embed_tokens": vocabulary, "model.norm": torch.ones(hidden)},
        "head": {"lm_head": vocabulary.flip(0)},
    }
    for index in range(scale.layers):
        files[f"layer-{index}"] = {f"model.layers.{index}.{name}": t for name, t in layer.items()}
    for name, tensors in files.items():
        save_file(
            {f"{key}.weight": t for key, t in tensors.items()}, folder / f"{name}.safetensors"
        )
    return {f"{key}.weight": f"{name}.safetensors" for name, keys in files.items() for key in keys}


def _random(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns).div_(columns**0.5).bfloat16()
