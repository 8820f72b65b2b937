"""A different name for each token, for responses that list logprobs by name."""

from array import array
from functools import cache

from plimsoll_router.frontend.text.tokenizer import Tokenizer

_BYTES, _ID = "bytes:", "token_id:"


class TokenNames:
    r"""A token is named by its text if no other token has that text.

    Part of a character is `bytes:\xe3\x81`, as in OpenAI's API, and so is a byte-fallback token
    with the same text as an ordinary one. What is still ambiguous is `token_id:7`, as in vLLM's.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._renamed: dict[int, str] = {}
        taken = set()
        for token in sorted(self._colliding(), key=lambda t: (t in tokenizer.byte_values, t)):
            name = first_choice = self._first_choice(token)
            if name in taken and token in tokenizer.byte_values:
                name = _name_by_bytes(bytes([tokenizer.byte_values[token]]))
            if name in taken:
                name = name_by_id(token)
            if name != first_choice:
                self._renamed[token] = name
            taken.add(name)

    def name(self, token: int) -> str:
        return self._renamed.get(token) or self._first_choice(token)

    def _first_choice(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            text = raw.decode()
        except UnicodeDecodeError:
            return _name_by_bytes(raw)
        return text if text and not text.startswith((_BYTES, _ID)) else name_by_id(token)

    def _colliding(self) -> list[int]:
        """Tokens that may share a name. A set of all the names would take tens of MiB."""
        texts = self._tokenizer.plain_texts
        names = (text or self._first_choice(token) for token, text in enumerate(texts))
        counts = bytearray(16 * len(texts))
        buckets = array("I", (hash(name) % len(counts) for name in names))
        for bucket in buckets:
            counts[bucket] = 2 if counts[bucket] else 1
        return [token for token, bucket in enumerate(buckets) if counts[bucket] > 1]


@cache
def token_names(tokenizer: Tokenizer) -> TokenNames:
    """Built for the first request that asks for logprobs, since it reads the whole vocabulary."""
    return TokenNames(tokenizer)


def name_by_id(token: int) -> str:
    return f"{_ID}{token}"


def _name_by_bytes(raw: bytes) -> str:
    return _BYTES + "".join(f"\\x{byte:02x}" for byte in raw)
