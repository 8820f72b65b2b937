"""A model's JSON files. `schema.py` checks their values; the shards import only this."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.readable import require_file

CONFIG_FILE = "config.json"


class UnsupportedError(StartError):
    """A setting is well formed, but Plimsoll does not implement it."""


def read_json(path: Path) -> dict[str, Any]:
    require_file(path)
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"{path} cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise StartError(f"{path} does not hold a JSON object.")
    return value


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    """In a model's files, a null is the same as a key left out."""
    return {key: value for key, value in values.items() if value is not None}


def with_text_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config, and under it the keys of its `text_config`, if it is a multimodal model's."""
    text = config.get("text_config")
    return without_nulls(text if isinstance(text, Mapping) else {}) | without_nulls(config)


def bad_value(key: str, value: object, problem: str, file: str = CONFIG_FILE) -> str:
    """The message for any value that is refused."""
    return f"{file} sets {key} to {json.dumps(value)}, {problem}."
