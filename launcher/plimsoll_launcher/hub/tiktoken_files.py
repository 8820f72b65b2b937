"""Builds a tokenizer.json from a vocabulary made for tiktoken: Mistral's or Kimi's.

transformers' converters need the tiktoken package for Kimi's file, and mistral-common for the
older of Mistral's.
"""

import os
from base64 import b64decode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from plimsoll_proto.errors import StartError
from plimsoll_router.frontend.text.tokenizer import BYTE_OF
from plimsoll_shard.spec.config_file import read_json
from plimsoll_shard.spec.readable import require_file

TEKKEN_FILE, KIMI_FILE = "tekken.json", "tiktoken.model"

_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
_TEKKEN_NAMES = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
}
# Up to version 7, a tekken.json may leave its special tokens unlisted. They are then these.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)

# Kimi's pattern is in no data file, only in this class of the model's own code.
_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = (
    r"[\p{Han}]+"
    f"|{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}"
    f"|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class _Vocabulary:
    # Splits text into the words within which tokens merge.
    pattern: str
    # The ordinary tokens, spelt as a byte-level tokenizer.json spells them. Low ids merge first.
    ids: dict[str, int]
    # These have the first ids.
    special_tokens: Sequence[str] = ()


def convert_tekken(file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the contents of a tokenizer.json, and the special tokens by name."""
    vocabulary = _read_tekken(file)
    pipeline = _build(vocabulary)
    pipeline.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", vocabulary.special_tokens.index("<s>"))]
    )
    named = {
        name: text for name, text in _TEKKEN_NAMES.items() if text in vocabulary.special_tokens
    }
    return orjson.loads(pipeline.to_str()), named


def take_tekken_pattern(stored: dict[str, Any], file: Path) -> None:
    """Make the tokenizer.json in `stored` split text as `file` does, if they share a vocabulary.

    Some of Mistral's tokenizer.json files, such as Mistral Small 3.1's, have another model's
    pattern. The rest of the file is kept, since fine-tunes add their tokens only there.
    """
    vocabulary, own = _read_tekken(file), stored["model"]["vocab"]
    if isinstance(own, dict) and vocabulary.ids.items() <= own.items():
        holder = Tokenizer(models.BPE())
        holder.pre_tokenizer = _pre_tokenizer(vocabulary.pattern)
        stored["pre_tokenizer"] = orjson.loads(holder.to_str())["pre_tokenizer"]


def is_kimi(folder: Path, settings: Mapping[str, Any]) -> bool:
    classes = settings.get("auto_map") or []
    if isinstance(classes, dict):
        classes = classes.get("AutoTokenizer") or []
    return _KIMI_CLASS in classes and os.path.lexists(folder / KIMI_FILE)


def convert_kimi(file: Path) -> dict[str, Any]:
    """Its special tokens are not included: tokenizer_config.json lists them."""
    require_file(file)
    try:
        lines = [line.split() for line in file.read_text("ascii").splitlines() if line]
        ids = {_spell(token): int(rank) for token, rank in lines}
    except ValueError:
        raise StartError(f"{file} is not a tiktoken vocabulary. Download it again.") from None
    _check_ids(file, ids, range(len(ids)))
    stored: dict[str, Any] = orjson.loads(_build(_Vocabulary(_KIMI_PATTERN, ids)).to_str())
    return stored


def _read_tekken(file: Path) -> _Vocabulary:
    stored = read_json(file)
    try:
        config = stored["config"]
        first, size = config["default_num_special_tokens"], config["default_vocab_size"]
        if stored.get("special_tokens") is None and config["version"] in _EARLY_VERSIONS:
            listed = dict(enumerate(_EARLY_SPECIAL_TOKENS))
        else:
            listed = {token["rank"]: token["token_str"] for token in stored["special_tokens"]}
        # The file lists more tokens than the model was trained with.
        used = stored["vocab"][: size - first]
        ids = {_spell(token["token_bytes"]): first + token["rank"] for token in used}
        _check_ids(file, ids, range(first, size))
        special = [listed.get(id_, f"<SPECIAL_{id_}>") for id_ in range(first)]
        return _Vocabulary(config["pattern"], ids, special)
    except KeyError as error:
        raise StartError(f"{file} is not a Tekken tokenizer: it has no {error}.") from None
    except (TypeError, ValueError) as error:
        raise StartError(f"{file} is not a Tekken tokenizer: {error}.") from None


def _spell(token_in_base64: str) -> str:
    return b64decode(token_in_base64, validate=True).decode("latin-1").translate(_CHARACTER_OF)


def _check_ids(file: Path, ids: Mapping[str, int], expected: range) -> None:
    """Without a token for every byte, the tokenizer would drop text silently."""
    if len(ids) != len(expected) or set(ids.values()) != set(expected) or BYTE_OF.keys() - ids:
        raise StartError(f"{file} lacks some of its tokens. Download it again.")


def _build(vocabulary: _Vocabulary) -> Tokenizer:
    special = {token: id_ for id_, token in enumerate(vocabulary.special_tokens)}
    # tiktoken takes a word that is in the vocabulary whole, whether or not merges lead to it.
    model = models.BPE(special | vocabulary.ids, list(_merges(vocabulary.ids)), ignore_merges=True)
    pipeline = Tokenizer(model)
    pipeline.pre_tokenizer = _pre_tokenizer(vocabulary.pattern)
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_special_tokens(list(special))
    return pipeline


def _merges(ids: Mapping[str, int]) -> Iterable[tuple[str, str]]:
    """tiktoken has no list of merges. It joins the two neighbours that give the lowest id."""
    for token in sorted(ids, key=ids.__getitem__):
        cuts = ((token[:at], token[at:]) for at in range(1, len(token)))
        pairs = [(left, right) for left, right in cuts if left in ids and right in ids]
        yield from sorted(pairs, key=lambda pair: ids[pair[0]])


def _pre_tokenizer(pattern: str) -> pre_tokenizers.PreTokenizer:
    words = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([words, as_bytes])
