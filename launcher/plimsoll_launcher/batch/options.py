"""The options that shape the results. An output can be resumed only with the same ones."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import orjson

from plimsoll_launcher.batch import BatchError

_NOT_DEFAULTS = "messages", "prompt", "input", "model", "stream"


@dataclass(frozen=True)
class Options:
    # Request fields, for the lines that do not set them.
    defaults: dict[str, Any] = field(default_factory=dict)
    system: str | None = None
    is_raw: bool = False

    @classmethod
    def of(
        cls,
        max_tokens: int | None,
        temperature: float | None,
        top_p: float | None,
        seed: int | None,
        system: str | None,
        is_raw: bool,
        extra_body: str | None,
    ) -> Self:
        if not all(math.isfinite(number or 0) for number in (temperature, top_p)):
            raise BatchError("--temperature and --top-p must be finite numbers.")
        flags = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
        defaults = _read_extra_body(extra_body) | {k: v for k, v in flags.items() if v is not None}
        if is_raw and "max_tokens" not in defaults:
            raise BatchError(
                "--raw needs --max-tokens, because a completion otherwise ends after 16 tokens."
            )
        try:
            orjson.dumps([defaults, system])
        except orjson.JSONEncodeError as error:
            raise BatchError(f"--system or --max-tokens cannot be sent as JSON: {error}.") from None
        return cls(defaults, system or None, is_raw)

    def identity(self) -> dict[str, Any]:
        """Unset options are left out, so that a new option changes no earlier output's ids."""
        named = {"defaults": self.defaults, "system": self.system, "raw": self.is_raw}
        return {name: value for name, value in named.items() if value}


def _read_extra_body(text: str | None) -> dict[str, Any]:
    try:
        fields = orjson.loads(text or "{}")
    except orjson.JSONDecodeError as error:
        raise BatchError(f"--extra-body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise BatchError('--extra-body must be a JSON object, such as {"stop": ["."]}.')
    if name := next((name for name in _NOT_DEFAULTS if name in fields), None):
        raise BatchError(f"--extra-body cannot set `{name}`.")
    return fields
