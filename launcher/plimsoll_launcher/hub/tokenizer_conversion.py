"""Uses transformers to build a tokenizer.json for a checkpoint that has none."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.readable import require_file

# These add nothing to sentencepiece, and their code does not run on today's transformers.
_PLAIN_SENTENCEPIECE = ("BaiChuanTokenizer", "BaichuanTokenizer")
_LLAMA = (None, "LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer")
_VOCABULARIES = ("*.model", "*.tiktoken", "vocab.*")
_TEST_TEXTS = ("The ship's load line", "  déjà vu,\n\t船の線 1234.5 🚢 ", "ﬁne  ＡＢ")


def convert_tokenizer(
    folder: Path, settings: Mapping[str, Any], trusts_remote_code: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the contents of a tokenizer.json, and the special tokens by name."""
    if not any(file for pattern in _VOCABULARIES for file in folder.glob(pattern)):
        raise StartError(
            f"{folder} has no tokenizer files: it needs tokenizer.json, or tekken.json, or "
            "tokenizer.model, or vocab.json with merges.txt."
        )
    if (folder / "vocab.json").exists() != (folder / "merges.txt").exists() and not any(
        folder.glob("*.model")
    ):
        raise StartError(
            f"{folder} has no tokenizer.json, and only one of vocab.json and merges.txt."
        )
    try:
        tokenizer = _load(folder, settings, trusts_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error) and not trusts_remote_code:
            raise StartError(
                f"The tokenizer in {folder} runs code of its own, which needs --trust-remote-code."
            ) from None
        raise
    pipeline = tokenizer.backend_tokenizer
    if pipeline.get_vocab_size() <= len(tokenizer.all_special_tokens):
        raise StartError(f"{folder} has no tokenizer files that {type(tokenizer).__name__} reads.")
    return json.loads(pipeline.to_str()), dict(tokenizer.special_tokens_map)


def _load(folder: Path, settings: Mapping[str, Any], trusts_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    name = settings.get("tokenizer_class")
    expected = _try_sentencepiece(folder / "tokenizer.model")
    if name in _PLAIN_SENTENCEPIECE:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    # Such files were written when this was the default, and the models expect it.
    options = {"add_bos_token": True} if expected and name in _LLAMA else {}
    own = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_remote_code, **options)

    def try_out(tokenizer: Any) -> list[list[int]]:
        return [tokenizer.encode(text, add_special_tokens=False) for text in _TEST_TEXTS]

    # The front end runs only `tokenizers` pipelines, so a slow Python tokenizer must be converted.
    is_runnable = hasattr(own, "backend_tokenizer")
    if expected and not (is_runnable and try_out(own) == expected):
        # This conversion follows the sentencepiece model's settings, and not those of a class.
        adds_bos = own.encode("")[:1] == [own.bos_token_id]
        special: dict[str, Any] = own.special_tokens_map
        plain = PreTrainedTokenizerFast.from_pretrained(folder, add_bos_token=adds_bos, **special)
        wanted = expected if is_runnable else try_out(own)
        if try_out(plain) != wanted and settings.get("legacy", True):
            _add_dummy_prefix(plain.backend_tokenizer)
        if try_out(plain) == wanted:
            return plain
    if is_runnable:
        return own  # a class may differ by design, as when it shifts sentencepiece's ids
    raise StartError(f"{type(own).__name__} runs only in Python. Add a tokenizer.json for it.")


def _add_dummy_prefix(pipeline: Any) -> None:
    """Add sentencepiece's leading space, which transformers 5.17 and older leave out."""
    # Metaspace adds none to a text that starts with a space, and sentencepiece does.
    second_space = normalizers.Replace(Regex(r"\A▁"), "▁▁")
    pipeline.normalizer = normalizers.Sequence([pipeline.normalizer, second_space])
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
    strip = decoders.Fuse(), decoders.Strip(" ", left=1)
    pipeline.decoder = decoders.Sequence([pipeline.decoder, *strip])


def _try_sentencepiece(file: Path) -> list[list[int]] | None:
    """The ids that sentencepiece gives the test texts, or None if the file does not exist."""
    if not file.exists():
        return None
    from sentencepiece import SentencePieceProcessor

    require_file(file)
    try:
        return list(SentencePieceProcessor(str(file)).encode(list(_TEST_TEXTS)))
    except RuntimeError:
        raise StartError(f"{file} is not a sentencepiece model. Add a tokenizer.json.") from None
