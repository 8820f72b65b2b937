"""From a checkpoint's tokenizer, template and generation files to the router's TextConfig."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from plimsoll_launcher.fetched import FetchConfig
from plimsoll_launcher.generation_config import read_generation_config
from plimsoll_launcher.tokenizer import (
    CheckpointTokenizer,
    load_tokenizer,
    named_tokens,
    read_if_present,
)
from plimsoll_proto.errors import StartError
from plimsoll_router.text.config import TemplateTraits, TextConfig
from plimsoll_router.text.probing import Findings, probe
from plimsoll_router.text.tokenizer import ids_around_text
from plimsoll_shard.weights.config_file import read_json

_NO_FINDINGS = Findings(TemplateTraits(), frozenset(), end_of_turn=None, writes_bos=False)


def resolve_text(folder: Path, config: FetchConfig, vocab_size: int) -> TextConfig:
    """`vocab_size` is the model's: the rows of its embedding and of its output matrix."""
    tokenizer = load_tokenizer(folder, config.options.trusts_remote_code)
    pipeline = tokenizer.pipeline
    generation, names_end_tokens = read_generation_config(folder, config.generation_config)
    other = read_json(config.tokenizer_config) if config.tokenizer_config else {}
    templates = _templates_in(other) or _own_templates(folder)
    special_tokens = tokenizer.special_tokens | named_tokens(other)

    def ids_of(tokens: Iterable[str | None]) -> set[int]:
        ids = (pipeline.token_to_id(token) for token in tokens if token)
        return {id_ for id_ in ids if id_ is not None}

    named_ends = tokenizer.special_tokens.get("eos_token"), special_tokens.get("eos_token")
    end_tokens = {*generation.eos_token_id, *ids_of(named_ends)}
    findings = _probe(templates, special_tokens, tokenizer, end_tokens)
    # The model's files may not know how a turn ends: they are incomplete, or the template is new.
    if not names_end_tokens or _templates_in(other):
        end_tokens |= ids_of([findings.end_of_turn])
    end_tokens &= set(range(vocab_size))

    leading, trailing = ids_around_text(pipeline)
    _check_embedding("The tokenizer adds", [*leading, *trailing], tokenizer, vocab_size)
    _check_embedding("The chat template uses", ids_of(findings.usual_tokens), tokenizer, vocab_size)
    with_text = set(pipeline.get_vocab().values()) - tokenizer.gaps
    spare_rows = set(range(vocab_size)) - with_text - end_tokens
    suppressed = {token for token in generation.banned_tokens if 0 <= token < vocab_size}

    file = config.private_folder / "tokenizer.json"
    file.write_text(pipeline.to_str(), "utf-8")
    return TextConfig(
        tokenizer_file=file,
        chat_templates=templates,
        template_traits=findings.traits,
        special_tokens=special_tokens,
        template_bos=pipeline.token_to_id(special_tokens["bos_token"])
        if findings.writes_bos
        else None,
        end_tokens=frozenset(end_tokens),
        banned_tokens=frozenset(spare_rows | suppressed),
        sampling_defaults=generation.sampling_defaults,
    )


def _own_templates(folder: Path) -> dict[str, str]:
    """As in transformers, a template in a file of its own wins over the tokenizer's settings."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    default = folder / "chat_template.jinja"
    if default.exists() or default.is_symlink():
        files["default"] = default
    templates = _templates_in(read_if_present(folder / "tokenizer_config.json"))
    for name, file in files.items():
        try:
            templates[name] = file.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartError(f"{file} cannot be read: {error}") from None
    return templates


def _templates_in(settings: Mapping[str, Any]) -> dict[str, str]:
    templates = settings.get("chat_template") or {}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates)


def _probe(
    templates: Mapping[str, str],
    special_tokens: Mapping[str, str],
    tokenizer: CheckpointTokenizer,
    end_tokens: set[int],
) -> Findings:
    if not templates.keys() & {"default", "tool_use"}:
        return _NO_FINDINGS
    added = tokenizer.pipeline.get_added_tokens_decoder()
    named = {special_tokens.get("bos_token"), special_tokens.get("eos_token")}
    controls = [
        token.content
        for id_, token in added.items()
        if token.special or id_ in end_tokens or token.content in named
    ]
    return probe(templates, special_tokens, [token.content for token in added.values()], controls)


def _check_embedding(
    who: str, ids: Iterable[int], tokenizer: CheckpointTokenizer, vocab_size: int
) -> None:
    if (highest := max(ids, default=0)) >= vocab_size:
        raise StartError(
            f"{who} the token {tokenizer.pipeline.id_to_token(highest)!r}, whose id is {highest}, "
            f"but the model's embedding has only {vocab_size} rows. The tokenizer does not match "
            "the weights, or they were saved without being resized for its new tokens."
        )
