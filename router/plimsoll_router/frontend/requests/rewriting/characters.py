"""The characters that an atom of a pattern matches, as ranges of code points."""

import re
from collections.abc import Iterable

from plimsoll_router.frontend.requests.rewriting.budget import RewriteError
from plimsoll_router.frontend.requests.rewriting.pattern_syntax import ANY_CHARACTER, CLASS_MEMBER

CODE_POINTS = 0x110000
_SURROGATES = range(0xD800, 0xE000)
# The start is in a range, and the end is not.
Ranges = tuple[tuple[int, int], ...]

_CONTROLS = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_HEXADECIMAL = re.compile(r"\\[xu]\{?([0-9a-fA-F]{1,6})\}?")
_CLASSES = {
    "d": "[0-9]",
    "w": "[0-9A-Za-z_]",
    "s": "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]",
}


def ranges_of(atom: str) -> Ranges:
    if atom in (".", ANY_CHARACTER):
        return _complement(((10, 11),) if atom == "." else ())
    if not atom.startswith("["):
        return _member(atom)
    if "&&" in atom or "--" in atom or "~~" in atom:
        raise RewriteError("it has an operation on classes")
    is_negated = atom.startswith("[^")
    members = CLASS_MEMBER.findall(atom[1 + is_negated : -1])[::-1]
    ranges: list[tuple[int, int]] = []
    while members:
        text = members.pop()
        if len(members) > 1 and members[-1] == "-" and not _is_class(text):
            _, last = members.pop(), members.pop()
            ranges.append((_code_point(text), _code_point(last) + 1))
            if ranges[-1][0] >= ranges[-1][1]:
                raise RewriteError("it has a range that runs backwards")
        else:
            ranges += _member(text)
    return _complement(merged(ranges)) if is_negated else merged(ranges)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return tuple(result)


def atom_of(ranges: Ranges) -> str:
    is_negated = ranges[-1][1] == CODE_POINTS
    members = []
    for start, end in _complement(ranges) if is_negated else ranges:
        first = _SURROGATES.stop if start in _SURROGATES else start
        last = _SURROGATES.start - 1 if end - 1 in _SURROGATES else end - 1
        if first <= last:
            members.append(_written(first) + (f"-{_written(last)}" if first < last else ""))
    if not members:
        return ANY_CHARACTER if is_negated else r"[^\s\S]"
    return f"[{'^' * is_negated}{''.join(members)}]"


def escaped(text: str) -> str:
    return "".join(_written(ord(character)) for character in text)


def _written(point: int) -> str:
    character = chr(point)
    if character in r"\.+*?()|[]{}^$&-~":
        return f"\\{character}"
    return character if character.isprintable() else f"\\x{{{point:x}}}"


def _is_class(text: str) -> bool:
    return len(text) == 2 and text[1] in "dDwWsS"


def _member(text: str) -> Ranges:
    if _is_class(text):
        ranges = ranges_of(_CLASSES[text[1].lower()])
        return _complement(ranges) if text[1].isupper() else ranges
    point = _code_point(text)
    return ((point, point + 1),)


def _code_point(text: str) -> int:
    if len(text) == 1 or (len(text) == 2 and not text[1].isalnum()):
        return ord(text[-1])
    if text[1:] in _CONTROLS:
        return ord(_CONTROLS[text[1:]])
    number = _HEXADECIMAL.fullmatch(text)
    if number and int(number[1], 16) < CODE_POINTS:
        return int(number[1], 16)
    raise RewriteError(f"it has `{text}`")


def _complement(ranges: Ranges) -> Ranges:
    edges = [0, *(edge for pair in ranges for edge in pair), CODE_POINTS]
    return tuple(pair for pair in zip(edges[::2], edges[1::2], strict=True) if pair[0] < pair[1])
