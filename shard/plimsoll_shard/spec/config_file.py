"""A model's JSON files, whose values are checked as they are read. This does not load torch."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.readable import require_file


def read_json(path: Path) -> dict[str, Any]:
    require_file(path)
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"{path} cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise StartError(f"{path} does not hold a JSON object.")
    return value


class Config(dict[str, Any]):
    """A null is the same as a key left out."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        super().__init__({key: value for key, value in values.items() if value is not None})
        self.file = file

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if value is None:
            raise StartError(f"{self.file} has no {key}.")
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and 0 < value < math.inf):
            raise self.complaint(key, "not a positive number")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if not value.is_integer():
            raise self.complaint(key, "not a whole number")
        return int(value)

    def switch(self, key: str, default: bool = False) -> bool:
        if self.get(key, default) not in (True, False):
            raise self.complaint(key, "not true or false")
        return bool(self.get(key, default))

    def sequence(self, key: str) -> list[Any]:
        if not isinstance(self.get(key, []), list):
            raise self.complaint(key, "not a list")
        return list(self.get(key, []))

    def section(self, key: str) -> "Config":
        if not isinstance(self.get(key, {}), dict):
            raise self.complaint(key, "not an object")
        return Config(self.get(key, {}), self.file)

    def allow(self, key: str, values: Collection[object] = ()) -> None:
        """For a key that changes the arithmetic: the only values that are implemented."""
        if key in self and self[key] not in list(values):
            choices = f". Supported: {', '.join(map(json.dumps, values))}" if values else ""
            raise self.complaint(key, f"which Plimsoll does not implement{choices}")

    def complaint(self, key: str, problem: str) -> StartError:
        return StartError(f"{self.file} sets {key} to {json.dumps(self[key])}, {problem}.")
