"""A Llama checkpoint of random weights, with a tokenizer made up on the spot."""

import json
from itertools import islice, product
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from plimsoll_launcher.gpu_check.scale import Scale

_END_TOKEN = "<|end|>"


def write_weights(folder: Path, scale: Scale) -> None:
    """A file for each layer. They hold the same numbers, which saves drawing billions."""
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
    places = {
        f"{key}.weight": f"{name}.safetensors" for name, keys in files.items() for key in keys
    }
    (folder / "weights.json").write_text(json.dumps(places))


def describe_model(folder: Path, weights: Path, scale: Scale) -> Path:
    """A model of the first `scale.layers` of the layers that `write_weights` left in `weights`."""
    folder.mkdir()
    places = json.loads((weights / "weights.json").read_text())
    left_out = {f"layer-{index}.safetensors" for index in range(scale.layers, len(places))}
    places = {name: file for name, file in places.items() if file not in left_out}
    for file in set(places.values()):
        (folder / file).symlink_to(weights / file)
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": scale.vocab_size,
        "hidden_size": scale.hidden_size,
        "intermediate_size": scale.intermediate_size,
        "num_hidden_layers": scale.layers,
        "num_attention_heads": scale.query_heads,
        "num_key_value_heads": scale.kv_heads,
        "max_position_embeddings": scale.context,
        "rope_theta": 500_000.0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END_TOKEN,
        "chat_template": "{% for message in messages %}{{ message.content }}\n{% endfor %}",
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    _tokenizer(scale.vocab_size).save(str(folder / "tokenizer.json"))
    return folder


def _random(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns).div_(columns**0.5).bfloat16()


def _tokenizer(size: int) -> Tokenizer:
    """Bytes, then every run of two to four lower-case letters, for as long as there is room."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ("".join(run) for length in (2, 3, 4) for run in product(letters, repeat=length))
    pieces = [_END_TOKEN, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(word[:-1], word[-1]) for word in islice(words, size - len(pieces))]
    pieces += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.add_special_tokens([_END_TOKEN])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
