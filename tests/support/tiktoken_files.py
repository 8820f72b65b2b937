"""Tiny vocabularies in Mistral's and Kimi's formats, and tiktoken's algorithm as their oracle."""

import json
import re
from base64 import b64encode
from functools import cache

from plimsoll_router.frontend.text.tokenizer import BYTE_OF
from tests.support.checkpoints import SPECIAL_TOKENS, VOCAB_SIZE, byte_level_tokenizer

NUM_SPECIAL = 30
# Unlike the `tokenizers` library's default, it splits numbers into digits.
PATTERN = " ?[a-zA-Z]+|[0-9]| ?[^ a-zA-Z0-9]+| +"


@cache
def ranked_tokens():
    """No merges lead to the first one after the bytes."""
    ids = byte_level_tokenizer().get_vocab()
    trained = [token for token in sorted(ids, key=ids.get) if token not in SPECIAL_TOKENS]
    merged = [bytes(map(BYTE_OF.get, token)) for token in trained if len(token) > 1]
    return [*dict.fromkeys([*(bytes([byte]) for byte in range(256)), b"qzxj", b"12", *merged])]


def tiktoken_ids(text, tokens, pattern, first_id=0):
    ranks, ids = {token: rank for rank, token in enumerate(tokens)}, []
    for word in map(str.encode, re.findall(pattern, text)):
        parts = [word] if word in ranks else [bytes([byte]) for byte in word]
        while joins := [
            (ranks[joined], at)
            for at in range(len(parts) - 1)
            if (joined := parts[at] + parts[at + 1]) in ranks
        ]:
            _, at = min(joins)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        ids += [first_id + ranks[part] for part in parts]
    return ids


def tekken_ids(text):
    return tiktoken_ids(text, ranked_tokens()[: VOCAB_SIZE - NUM_SPECIAL], PATTERN, NUM_SPECIAL)


def save_tekken(folder, special_tokens=None, version="v7"):
    """As in a real one, the last tokens are beyond the model's vocabulary."""
    vocab = [
        {"rank": rank, "token_bytes": b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(ranked_tokens())
    ]
    assert NUM_SPECIAL + len(vocab) > VOCAB_SIZE
    config = {
        "pattern": PATTERN,
        "num_vocab_tokens": len(vocab),
        "default_vocab_size": VOCAB_SIZE,
        "default_num_special_tokens": NUM_SPECIAL,
        "version": version,
    }
    stored = {"config": config, "vocab": vocab}
    if special_tokens:
        stored["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(special_tokens)
        ]
    (folder / "tekken.json").write_text(json.dumps(stored))


def save_kimi(folder, tokens):
    """Its special tokens follow `tokens`, with a gap."""
    lines = (f"{b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    special = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 5: "[PAD]"}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            len(tokens) + offset: {"content": token, "special": True}
            for offset, token in special.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
