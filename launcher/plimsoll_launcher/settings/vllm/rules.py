"""How a row of the table of vLLM's flags is declared."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

# By a flag's name without dashes: its text, a list of texts, or for a switch True or False.
Given = Mapping[str, Any]
# From one flag's value, and all that the line gives, to settings. Raises ValueError to refuse.
Conversion = Callable[[Any, Given], dict[str, Any]]


class Outcome(Enum):
    """A section of the table in docs/configuration.md."""

    TRANSLATED = "Translated"
    UNNEEDED = "Accepted, with a line in the log"
    REFUSED = "Refused"


class Takes(Enum):
    NOTHING = auto()  # a switch, which `--no-` turns off
    ONE = auto()
    ONE_OR_NONE = auto()
    SEVERAL = auto()


@dataclass(frozen=True)
class Rule:
    """`flags` are separated by spaces, and written much as for getopt.

    `name` is a switch, `name=` takes a value, `name=?` may take one, and `name=...` takes several.
    `name=a|b` takes a value, and is accepted with only these.
    """

    outcome: Outcome
    flags: str
    meaning: str
    convert: Conversion | None = None
    # Whether the log gives the meaning of a flag that was translated.
    is_explained: bool = False


@dataclass(frozen=True)
class Flag:
    name: str
    takes: Takes
    accepted: tuple[str, ...]
    rule: Rule


def flags_of(rule: Rule) -> Iterator[Flag]:
    for entry in rule.flags.split():
        name, equals, values = entry.partition("=")
        if takes := {"...": Takes.SEVERAL, "?": Takes.ONE_OR_NONE}.get(values):
            yield Flag(name, takes, (), rule)
        else:
            accepted = tuple(values.split("|")) if values else ()
            yield Flag(name, Takes.ONE if equals else Takes.NOTHING, accepted, rule)
