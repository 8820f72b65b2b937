"""The `id` of a result, which says what the result is of. It is all that a run resumes from.

Users keep their outputs, so later releases have to read this format. docs/batch.md describes it.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Self

_ID = re.compile(
    r"batch_req_v1_([0-9a-f]{16})_([0-9a-f]{8})_([0-9a-f]{8})_([0-9]{10})(?:_([0-9a-f]{8}))?"
)
_ANY_VERSION = re.compile(r"batch_req_v\d+_")


@dataclass(frozen=True)
class Origin:
    """Digests of all that a run's results depend on."""

    input: str
    options: str
    model: str

    @classmethod
    def of(cls, input_digest: str, options: dict[str, Any], model: dict[str, Any]) -> Self:
        return cls(input_digest[:16], _digest(options), _digest(model))

    @property
    def prefix(self) -> str:
        return f"batch_req_v1_{self.input}_{self.options}_{self.model}_"

    def result_id(self, line_number: int, weights: str | None = None) -> str:
        """The number is padded, so that `sort` puts an output in the order of its input."""
        return f"{self.prefix}{line_number:010}{f'_{weights}' if weights else ''}"

    def line_number(self, result_id: Any) -> int:
        """Raises ValueError, with what the id is of, if it is not of this origin."""
        if not (match := _ID.fullmatch(str(result_id))):
            if _ANY_VERSION.match(str(result_id)):
                raise ValueError("a result from a later release of Plimsoll")
            raise ValueError("not a result of `plimsoll batch`")
        if match[1] != self.input:
            raise ValueError("a result for another input, or for this one before it was edited")
        if match[2] != self.options:
            raise ValueError(
                "a result with other values of --max-tokens, --temperature, --top-p, --seed, "
                "--system, --raw or --extra-body"
            )
        if match[3] != self.model:
            raise ValueError(
                "a result from another model, --revision, --quantize, --lora-adapters or "
                "--max-image-tokens"
            )
        return int(match[4])


def weights_of(result_id: str) -> str | None:
    """Of an id that `line_number` has accepted. None if its server did not identify its weights."""
    match = _ID.fullmatch(result_id)
    return match and match[5]


def weights_digest(from_info: Any, adapters: dict[str, str]) -> str | None:
    """`adapters` has each one's digest by its name."""
    others = {"adapters": adapters} if adapters else {}
    return _digest({"weights": from_info} | others) if from_info else None


def _digest(value: dict[str, Any]) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:8]
