"""The checkpoint's tokenizer: its tokenizer.json, with what its other files add.

The file is not loaded through transformers, which would rebuild the tokenizer from the name of its
class. That can split text differently from the file that the model was trained with.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import tokenizers
from tokenizers import processors

from plimsoll_launcher.hub import tiktoken_files
from plimsoll_launcher.hub.tokenizer_conversion import convert_tokenizer
from plimsoll_proto.errors import StartError, describe
from plimsoll_router.frontend.text.tokenizer import ids_around_text
from plimsoll_shard.spec.config_file import read_json, with_text_keys

_TOKEN_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class CheckpointTokenizer:
    pipeline: tokenizers.Tokenizer
    # By the name that templates use, such as bos_token.
    special_tokens: dict[str, str]
    # Unused ids between those of real tokens.
    gaps: frozenset[int]


def load_tokenizer(folder: Path, trusts_remote_code: bool) -> CheckpointTokenizer:
    settings = read_if_present(folder / "tokenizer_config.json")
    try:
        stored, named = _read_or_convert(folder, settings, trusts_remote_code)
        return _complete(folder, stored, named, settings)
    except StartError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        reason = " ".join(describe(error).split())
        raise StartError(f"The tokenizer in {folder} cannot be loaded: {reason}") from None


def read_if_present(file: Path) -> dict[str, Any]:
    return read_json(file) if os.path.lexists(file) else {}


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Named tokens such as bos_token, from a tokenizer_config.json or special_tokens_map.json."""
    extra = settings.get("extra_special_tokens")
    listed = {**(extra if isinstance(extra, dict) else {}), **settings}
    return {
        name: _content(token)
        for name, token in listed.items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def _read_or_convert(
    folder: Path, settings: Mapping[str, Any], trusts_remote_code: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the contents of a tokenizer.json, and the special tokens that its source names."""
    file, tekken = folder / "tokenizer.json", folder / tiktoken_files.TEKKEN_FILE
    # A dangling link is an error, not a reason to fall back to the other files.
    if os.path.lexists(file):
        stored = read_json(file)
        if os.path.lexists(tekken):
            tiktoken_files.take_tekken_pattern(stored, tekken)
        return stored, {}
    if os.path.lexists(tekken):
        return tiktoken_files.convert_tekken(tekken)
    if tiktoken_files.is_kimi(folder, settings):
        return tiktoken_files.convert_kimi(folder / tiktoken_files.KIMI_FILE), {}
    return convert_tokenizer(folder, settings, trusts_remote_code)


def _complete(
    folder: Path, stored: dict[str, Any], named: dict[str, str], settings: dict[str, Any]
) -> CheckpointTokenizer:
    older = read_if_present(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in settings:  # newer settings, which make the older files obsolete
        named = named | named_tokens(older) | named_tokens(settings)
        declared = {int(id_): token for id_, token in settings["added_tokens_decoder"].items()}
    else:
        named = named | named_tokens(settings) | named_tokens(older)
        listed = read_if_present(folder / "added_tokens.json")
        declared = {id_: {"content": content} for content, id_ in listed.items()}
    special = [*(named[n] for n in _TOKEN_NAMES if n in named), *_listed_tokens(settings, older)]
    gaps = _declare_tokens(stored, declared, special)
    if stored["model"].get("dropout"):  # BPE dropout is for training: it splits words at random
        stored["model"]["dropout"] = None
    stored["truncation"] = stored["padding"] = None
    pipeline = tokenizers.Tokenizer.from_buffer(orjson.dumps(stored))

    # Some checkpoints leave these names to the defaults of a tokenizer class.
    model = with_text_keys(read_if_present(folder / "config.json"))
    for name in "bos_token", "eos_token":
        ids = model.get(f"{name}_id")
        first = ids[0] if ids and isinstance(ids, list) else ids
        for id_, token in pipeline.get_added_tokens_decoder().items():
            if id_ == first and name not in settings:
                named.setdefault(name, token.content)
    _set_bos_and_eos(pipeline, named, settings)
    return CheckpointTokenizer(pipeline, named, gaps)


def _listed_tokens(*files: Mapping[str, Any]) -> Iterator[str]:
    for file in files:
        for key in "additional_special_tokens", "extra_special_tokens":
            tokens = file.get(key) or []
            yield from map(_content, tokens.values() if isinstance(tokens, dict) else tokens)


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _declare_tokens(
    stored: dict[str, Any], declared: Mapping[int, Mapping[str, Any]], special: list[str]
) -> frozenset[int]:
    """Add the settings' tokens to `stored`, each with its own id. Returns the gaps among them."""
    vocab = stored["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {e[0]: id_ for id_, e in enumerate(vocab)}
    pieces = {id_: piece for piece, id_ in ids.items()}
    added = {token["id"]: token for token in stored.get("added_tokens") or []}
    ids |= {token["content"]: id_ for id_, token in added.items()}

    def add(id_: int, token: Mapping[str, Any]) -> None:
        is_special = token.get("special", token["content"] in special)
        usual = dict.fromkeys(_FLAGS, False) | {"special": is_special, "normalized": not is_special}
        given = {key: token[key] for key in ("content", *_FLAGS) if key in token}
        added[id_] = added.get(id_, usual) | given | {"id": id_}

    for id_, token in declared.items():
        if token["content"] in ids:  # if the files disagree on its id, tokenizer.json wins
            add(ids[token["content"]], token)
            continue
        # Fine-tuners rename a reserved token in the settings alone.
        if id_ in pieces:
            if id_ not in added or not isinstance(vocab, dict):
                raise StartError(
                    f"The tokenizer's settings give id {id_} to {token['content']!r}, but its "
                    f"vocabulary has {pieces[id_]!r} there."
                )
            vocab[token["content"]] = vocab.pop(pieces[id_])
        ids.pop(added.get(id_, {}).get("content"), None)
        ids[token["content"]] = id_
        add(id_, token)
    for content in special:
        if content not in ids:  # as transformers does, it takes the next free id
            ids[content] = max(len(vocab) - 1, *added, 0) + 1
        if ids[content] not in added:
            add(ids[content], {"content": content})

    # The library numbers added tokens one after another, whatever ids the file gives them.
    gaps = frozenset(range(len(vocab), max(added, default=0))) - added.keys() - pieces.keys()
    for id_ in gaps:
        add(id_, {"content": f"<|no token {id_}|>", "special": True})
    stored["added_tokens"] = [added[id_] for id_ in sorted(added)]
    return gaps


def _set_bos_and_eos(
    pipeline: tokenizers.Tokenizer, named: Mapping[str, str], settings: Mapping[str, Any]
) -> None:
    """add_bos_token and add_eos_token override tokenizer.json where they are set."""
    in_file = ids_around_text(pipeline)
    wanted = []
    for name, ids in zip(("bos_token", "eos_token"), in_file, strict=True):
        token = pipeline.token_to_id(named[name]) if name in named else None
        adds = settings.get(f"add_{name}")
        if adds is False:
            ids = [id_ for id_ in ids if id_ != token]
        elif adds and token is not None and not ids:
            ids = [token]
        wanted.append(ids)
    if tuple(wanted) != in_file:
        # Placeholder names, because the library would misread a token with a space or a colon.
        leading, trailing = ([f"token{id_}" for id_ in ids] for ids in wanted)
        pipeline.post_processor = processors.TemplateProcessing(
            single=[*leading, "$A", *trailing],
            special_tokens=[(f"token{id_}", id_) for ids in wanted for id_ in ids],
        )
