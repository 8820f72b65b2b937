"""Values of any size that cost a server much more memory or time than their bytes suggest."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import orjson

# A placeholder. It is replaced by a different number wherever it occurs in a request, so that tool
# names are unique
# and no cache can share one request's schema with another.
MARK = "@mark@"

Filler = Callable[[int], Any]


def bounded_integers(count: int, name: str = MARK) -> dict[str, Any]:
    """A JSON schema that is slow to compile: each range becomes a regular expression."""
    fields = {
        f"n{i}": {"type": "integer", "minimum": -7919 * i - 13, "maximum": 104_729 * i + 17}
        for i in range(count)
    }
    properties = {name: {"type": "null"}} | fields
    return {"type": "object", "properties": properties, "required": list(fields)}


def token_ids(count: int, vocab_size: int) -> list[int]:
    """The highest ids first: Python interns small integers, so those would cost less memory."""
    return list(islice(cycle(range(vocab_size - 1, -1, -1)), count))


def _text(unit: str) -> Filler:
    # One character outside the basic plane makes Python use four bytes for every character.
    return lambda size: f"🚢{(unit * size)[: max(0, size - 1 - len(MARK))]}{MARK}"


def _in_a_string(filler: Filler) -> Filler:
    return lambda size: orjson.dumps(filler(size)).decode()


def _grammar(size: int) -> str:
    return f'start: "{MARK}"' + "".join(f' | "w{i}"' for i in range(size))


OBJECTS: dict[str, Filler] = {
    "empty arrays": lambda size: {MARK: size * [[]]},
    "short strings": lambda size: {MARK: size * ["é€"]},
    "numbers": lambda size: {MARK: size * [0.5]},
    "keys": lambda size: {MARK: 0} | {f"{i:x}": 0 for i in range(size)},
    "bounded integers": bounded_integers,
    "a long enum": lambda size: {"properties": {MARK: {"enum": [f"{i:x}" for i in range(size)]}}},
}
STRINGS: dict[str, Filler] = {
    "digits": _text("1"),
    "spaces": _text(" "),
    "non-ASCII words": _text("é "),
    "a grammar": _grammar,
    "empty arrays in a string": _in_a_string(OBJECTS["empty arrays"]),
    "bounded integers in a string": _in_a_string(bounded_integers),
}
