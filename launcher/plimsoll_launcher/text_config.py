"""From a checkpoint's tokenizer, template and generation files to the router's TextConfig."""

from pathlib import Path

from plimsoll_launcher.fetched import FetchConfig
from plimsoll_launcher.tokenizer import load_tokenizer
from plimsoll_proto.errors import StartError
from plimsoll_router.text.config import TextConfig
from plimsoll_shard.weights.config_file import read_json

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def resolve_text(folder: Path, config: FetchConfig) -> TextConfig:
    tokenizer = load_tokenizer(folder, config.options.trusts_remote_code)
    backend = tokenizer.backend_tokenizer
    if backend.get_vocab_size(with_added_tokens=True) <= len(tokenizer.all_special_tokens):
        raise StartError(f"{folder} has no tokenizer files, such as tokenizer.json.")
    file = config.private_folder / "tokenizer.json"
    backend.save(str(file), pretty=False)

    source = folder / "generation_config.json"
    generation = read_json(source if source.exists() else folder / "config.json")
    end_tokens = generation.get("eos_token_id")
    end_tokens = end_tokens if isinstance(end_tokens, list) else [end_tokens]
    other = read_json(config.tokenizer_config) if config.tokenizer_config else {}
    templates = other.get("chat_template") or tokenizer.chat_template or {}
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    special_tokens = dict(tokenizer.special_tokens_map)
    for name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
        if token := other.get(name):
            special_tokens[name] = token["content"] if isinstance(token, dict) else token
    return TextConfig(
        tokenizer_file=file,
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        special_tokens=special_tokens,
        end_tokens=frozenset([*end_tokens, tokenizer.eos_token_id]) - {None},
        sampling_defaults={
            name: generation[name]
            for name in _SAMPLING_DEFAULTS
            if generation.get(name) is not None
        },
    )
