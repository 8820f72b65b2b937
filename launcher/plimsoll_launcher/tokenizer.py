"""Has transformers turn a model's tokenizer files into one that the `tokenizers` library runs."""

from pathlib import Path
from typing import Any

from plimsoll_proto.errors import StartError, describe
from plimsoll_shard.weights.config_file import read_json

# These add nothing to sentencepiece, and their code does not run on today's transformers.
_PLAIN_SENTENCEPIECE = ("BaiChuanTokenizer", "BaichuanTokenizer")
_LLAMA = (None, "LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer")
_TRIAL_TEXTS = ("The ship's load line", "  déjà vu,\n\t船の線 1234.5 🚢 ")


def load_tokenizer(folder: Path, trusts_remote_code: bool) -> Any:
    file = folder / "tokenizer_config.json"
    settings = read_json(file) if file.exists() else {}
    try:
        return _load(folder, settings, trusts_remote_code)
    except Exception as error:
        reason = " ".join(describe(error).split())
        if "trust_remote_code" in reason and not trusts_remote_code:
            reason = "it runs code of its own, which needs --trust-remote-code."
        raise StartError(f"The tokenizer in {folder} cannot be loaded: {reason}") from None


def _load(folder: Path, settings: dict[str, Any], trusts_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    name = settings.get("tokenizer_class")
    if name in _PLAIN_SENTENCEPIECE:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    options = {}
    is_sentencepiece = (folder / "tokenizer.model").exists()
    if is_sentencepiece and name in _LLAMA and not (folder / "tokenizer.json").exists():
        # Such files were written when this was the default, and the models expect it.
        options["add_bos_token"] = settings.get("add_bos_token", True)
    own = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_remote_code, **options)
    if hasattr(own, "backend_tokenizer"):
        return own
    # The router runs no Python tokenizer. Most only wrap sentencepiece, which can be converted.
    if is_sentencepiece:
        special: dict[str, Any] = own.special_tokens_map
        adds_bos = own.encode("")[:1] == [own.bos_token_id]
        plain = PreTrainedTokenizerFast.from_pretrained(folder, add_bos_token=adds_bos, **special)
        if all(plain.encode(text) == own.encode(text) for text in _TRIAL_TEXTS):
            return plain
    raise StartError(f"{type(own).__name__} runs only in Python. Add a tokenizer.json for it.")
