"""A Llama checkpoint of random weights, with a tokenizer made up on the spot."""

import json
import shutil
from itertools import islice, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from plimsoll_launcher.gpu_check.scale import Scale

_END_TOKEN = "<|end|>"


def checkpoint(scratch: Path, scale: Scale) -> Path:
    """Written by the first part that needs it, and kept for the later ones."""
    folder = scratch / f"{scale.layers}-layers"
    # Written last, since a part may be killed half way through.
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    from plimsoll_launcher.gpu_check.weights import write_weights  # loading torch takes seconds

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_config(folder, scale)
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END_TOKEN,
        "chat_template": "{% for message in messages %}{{ message.content }}\n{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    _tokenizer(scale.vocab_size).save(str(folder / "tokenizer.json"))
    index.write_text(json.dumps({"weight_map": write_weights(folder, scale)}))
    return folder


def write_config(folder: Path, scale: Scale) -> None:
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
    (folder / "config.json").write_text(json.dumps(config))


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
