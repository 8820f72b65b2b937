"""Reads a JSON schema's `pattern` into groups and atoms, and writes it as Rust's regex reads it."""

import re
from typing import NamedTuple

from plimsoll_router.frontend.requests.rewriting.budget import RewriteError

ANY_CHARACTER = "(?s:.)"
LOOKAHEADS = ("(?=", "(?!")
WORD_BOUNDARIES = (r"\b", r"\B")
_MAX_LENGTH = 32_768
_MAX_DEPTH = 50
_ESCAPE = r"\\[pPxu]\{[^{}]*+\}|\\[pP].|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\."
# `[` stands for itself in a class, as in JavaScript, except where only Rust's reading makes sense.
_INNER_CLASS = r"\[:\^?[a-z]++:\]|(?:&&|--)\[(?:\\.|[^\[\]\\])++\]"
_TOKEN = re.compile(
    r"(?P<flags>\(\?[a-zA-Z-]++\))"
    r"|(?P<opening>\((?:\?(?:<?[=!]|P?<\w++>|[a-zA-Z-]*+:))?)"
    r"|(?P<quantifier>(?:[*+?]|\{ *+(?:[0-9]{1,10} *+(?:, *+[0-9]{0,10})?|,[0-9]{1,10}) *+\})\??)"
    rf"|(?P<set>\[\^?+(?:\](?=(?:\\.|[^\[\]\\])*+\]))?(?:{_INNER_CLASS}|\\.|[^\]\\])*+\])"
    rf"|{_ESCAPE}|[^\[\\]",
    re.DOTALL,
)
CLASS_MEMBER = re.compile(rf"{_INNER_CLASS}|{_ESCAPE}|.", re.DOTALL)
_ATOMS = {
    "{": r"\{",
    "}": r"\}",
    "]": r"\]",
    r"\A": "^",
    r"\z": "$",
    r"\Z": "$",
    r"\<": "<",
    r"\>": ">",
    r"\0": r"\x00",
    "[^]": ANY_CHARACTER,
    "[]": r"[^\s\S]",
}
_MEMBERS = {"[": r"\[", r"\b": r"\x08", r"\0": r"\x00", r"\<": "<", r"\>": ">"}


class Item(NamedTuple):
    """An atom, or the opening of a group and its branches."""

    text: str
    branches: "Branches" = ()
    quantifier: str = ""

    @property
    def is_flags(self) -> bool:
        return self.text.startswith("(?") and self.text.endswith(")") and ":" not in self.text


Branch = tuple[Item, ...]
Branches = tuple[Branch, ...]


def parsed(pattern: str) -> Branches:
    if len(pattern) > _MAX_LENGTH:  # each item takes a hundred bytes
        raise RewriteError(f"it has more than {_MAX_LENGTH} characters")
    outer: list[tuple[str, list[list[Item]]]] = []
    branches: list[list[Item]] = [[]]
    position = 0
    while position < len(pattern):
        token = _TOKEN.match(pattern, position)
        if token is None:
            raise RewriteError("it ends inside a class or an escape")
        position, text = token.end(), token[0]
        if token["opening"]:
            if len(outer) == _MAX_DEPTH:
                raise RewriteError(f"its groups are nested more than {_MAX_DEPTH} deep")
            # Nothing is captured, and llguidance gives one name a meaning of its own.
            outer.append(("(?:" if text[-1] in "(>" else text, branches))
            branches = [[]]
        elif text == ")":
            if not outer:
                raise RewriteError("it closes a group that is not open")
            inner = tuple(map(tuple, branches))
            opening, branches = outer.pop()
            branches[-1].append(Item(opening, inner))
        elif text == "|":
            branches.append([])
        elif token["quantifier"]:
            if not branches[-1] or branches[-1][-1].quantifier:
                raise RewriteError(f"its `{text}` has nothing to repeat")
            # Laziness does not change whether there is a match.
            quantifier = text[0] + text[1:].removesuffix("?").replace(" ", "")
            branches[-1][-1] = branches[-1][-1]._replace(quantifier=quantifier.replace("{,", "{0,"))
        elif token["set"] and text not in _ATOMS:
            members = CLASS_MEMBER.sub(lambda m: _spelled(m[0], _MEMBERS), text[1:-1])
            branches[-1].append(Item(f"[{members}]"))
        else:
            branches[-1].append(Item(_spelled(text, _ATOMS)))
    if outer:
        raise RewriteError("it leaves a group open")
    return tuple(map(tuple, branches))


def _spelled(text: str, spellings: dict[str, str]) -> str:
    """Zod 3 escapes any character but ASCII's letters and digits. Rust allows only punctuation."""
    if len(text) == 2 and text[0] == "\\" and not text.isascii():
        return text[1]
    return spellings.get(text, text)


def written(branches: Branches) -> str:
    return "|".join("".join(map(_written_item, branch)) for branch in branches)


def _written_item(item: Item) -> str:
    inside = f"{written(item.branches)})" if item.branches else ""
    return item.text + inside + item.quantifier


def for_whole_text(branches: Branches) -> Branches:
    """What matches a whole text if the pattern is found anywhere in it."""
    return _padded(_padded(branches, "^", 1), "$", -1)


def _padded(branches: Branches, anchor: str, step: int) -> Branches:
    result = []
    for branch in branches:
        items = list(branch[::step])
        edge = next((index for index, item in enumerate(items) if not item.is_flags), None)
        if edge is None:
            items.append(Item(ANY_CHARACTER, quantifier="*"))
        elif items[edge].text == "(?:" and not items[edge].quantifier:
            items[edge] = Item("(?:", _padded(items[edge].branches, anchor, step))
        elif items[edge] != Item(anchor):
            items.insert(edge, Item(ANY_CHARACTER, quantifier="*"))
        result.append(tuple(items[::step]))
    return tuple(result)
