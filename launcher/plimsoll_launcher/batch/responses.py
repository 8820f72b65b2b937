"""A server's response. Logprobs can make one very large, so its body is never in memory whole."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import orjson

from plimsoll_launcher.bench.target import describe_refusal
from plimsoll_proto.sizes import KIB

LARGEST_PARSED = 256 * KIB
_PIECE_BYTES = 64 * KIB
# JSON has line breaks only between its values, where a space means the same.
_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    is_truncated: bool


class Response:
    def __init__(self, status: int, request_id: str, retry_after: float, body: IO[bytes]) -> None:
        self.status, self.request_id, self.retry_after = status, request_id, retry_after
        self._body = body
        self._size = body.seek(0, os.SEEK_END)
        # None unless the body is a JSON object. Of a large one, only `usage` is read.
        self.fields = self._parse() if self._size <= LARGEST_PARSED else self._parse_ends()

    @property
    def description(self) -> str:
        """One line that is safe to print, for a response that is not a result."""
        error = _get(self.fields, "error")
        message = _get(error, "message") or error
        text = describe_refusal(self.status, self._read(0, KIB))
        if isinstance(message, str):
            text = f"HTTP {self.status}: {message:.1000}"
        return "".join(each if each.isprintable() else " " for each in text)

    @property
    def usage(self) -> Usage:
        usage, choices = _get(self.fields, "usage"), _get(self.fields, "choices")
        details = _get(usage, "prompt_tokens_details") or _get(usage, "input_tokens_details")
        reasons = [_get(c, "finish_reason") for c in choices] if isinstance(choices, list) else []
        return Usage(
            _count(usage, "prompt_tokens") or _count(usage, "input_tokens"),
            _count(details, "cached_tokens"),
            _count(usage, "completion_tokens") or _count(usage, "output_tokens"),
            "length" in reasons or _get(self.fields, "status") == "incomplete",
        )

    def pieces(self) -> Iterator[bytes]:
        """The body, as JSON on one line. A proxy's error page becomes an error object."""
        if self.fields is None:
            yield orjson.dumps({"error": {"message": self.description}})
            return
        for start in range(0, self._size, _PIECE_BYTES):
            yield self._read(start, _PIECE_BYTES).translate(_ONE_LINE)

    def _read(self, start: int, size: int) -> bytes:
        self._body.seek(start)
        return self._body.read(size)

    def _parse(self) -> dict[str, Any] | None:
        try:
            value = orjson.loads(self._read(0, self._size))
        except orjson.JSONDecodeError:
            return None
        return value if isinstance(value, dict) else None

    def _parse_ends(self) -> dict[str, Any] | None:
        end = self._read(self._size - _PIECE_BYTES, _PIECE_BYTES).decode(errors="replace")
        if not (self._read(0, KIB).lstrip().startswith(b"{") and end.rstrip().endswith("}")):
            return None
        with suppress(ValueError):
            usage, _ = json.JSONDecoder().raw_decode(end.rpartition('"usage":')[2].lstrip())
            return {"usage": usage}
        return {}


def _get(value: Any, name: str) -> Any:
    """Servers differ in what they leave out or set to null."""
    return value.get(name) if isinstance(value, dict) else None


def _count(value: Any, name: str) -> int:
    return count if isinstance(count := _get(value, name), int) else 0
