"""Strings that a model writes between marks, as they are, with no escapes."""

from collections.abc import Sequence
from functools import cache

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.constraint import literal
from plimsoll_router.frontend.requests.reply_grammar.builder import (
    ANY,
    Builder,
    either,
    optional_space,
    without,
)
from plimsoll_router.frontend.requests.reply_grammar.schemas import Schema, constants_of
from plimsoll_router.frontend.requests.string_rules import raw_string_rule
from plimsoll_router.frontend.text.replies.patterns import PieceKind
from plimsoll_router.frontend.text.replies.syntax import Enclosure


def allowed_strings(builder: Builder, schemas: Sequence[Schema], is_strict: bool) -> str | None:
    """A terminal for the strings that fit one of the schemas. None if all strings do."""
    options = []
    for schema in schemas:
        try:
            restriction = raw_string_rule("tools", schema)
        except InvalidRequestError:
            if is_strict:
                raise
            restriction = None
        terms = [builder.terminal(restriction, () if is_strict else [ANY])] if restriction else []
        if (values := constants_of(schema)) is not None:
            terms.append(either(literal(value) for value in values if isinstance(value, str)))
        if not terms:
            return None
        options.append(" & ".join(terms))
    return builder.terminal(either(options))


def raw_string(
    builder: Builder, string: Enclosure, allowed: str | None, marks: str, **slots: str
) -> str:
    """All that follows the opening. It mirrors how TaggedReader treats the padding."""
    end, first, last = string.end, literal(string.first_padding), literal(string.last_padding)
    assert end is not None
    spelled, padded = literal(end.text), [first] * bool(string.first_padding)
    if allowed is not None:
        text = f"({allowed} & {builder.terminal(_never_containing(end.text))})"
        if end.kind is PieceKind.TOKEN:
            body = f"{builder.terminal(f'{first}? {text} {last}?')} {builder.token(end.text)}"
        else:
            forms = [f"{first} {text} {last}", f"{without(text, padded)} {last}?"]
            body = builder.terminal(f"{either(forms)} {spelled}")
    elif end.kind is PieceKind.TOKEN or not padded:
        body = builder.text_until(end, marks)
    else:
        forms = [
            builder.lazy(f"{first} ({ANY} {last})? {spelled}"),
            builder.lazy(without(f"{ANY} {spelled}", padded)),
        ]
        if marks:
            start = builder.terminal(f"{first} {ANY}")
            forms.append(f"{start} {marks} {builder.text_through(f'{last} {spelled}', marks)}")
        body = either(forms)
    space = builder.terminal(optional_space(string.next_padding)) if string.next_padding else ""
    return builder.rule(f"{body} {builder.sequence(string.rest, False, **slots)} {space}")


@cache
def _never_containing(mark: str) -> str:
    """With a negation beside a long `maxLength`, llguidance runs out of work in mid-string."""
    if len(mark) == 1 or mark[0] in mark[1:]:
        return without(ANY, inside=[literal(mark)])
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in mark)
    starts = ["".join(rest[:length]) for length in range(len(rest))]
    # The mark's first character and part of the others, any number of times, and then a break.
    begun = f"({first}({'|'.join(starts)}))"
    broken = "|".join(
        f"{start}[^{first}{wrong}]" for start, wrong in zip(starts, rest, strict=True)
    )
    return f"/([^{first}]|{begun}*{first}({broken}))*{begun}*/"
