"""Finds where free text ends, holding back no more of it than is needed to tell."""

from collections.abc import Collection

from plimsoll_router.frontend.text.stops import partial_match_start


def text_before(held: str, marks: Collection[str], padding: str) -> tuple[str, str | None, str]:
    """The text that is final, the mark that ends it if there is one, and what is left.

    What is left begins with that mark. `padding` is dropped if it comes right before the mark.
    """
    end, found = len(held), None
    for mark in marks:
        if 0 <= (at := held.find(mark)) < end:
            end, found = at, mark
    if found is None:
        for mark in marks:
            end = min(end, partial_match_start(held, mark))
    start = padding_start(held, end, padding)
    return held[:start], found, held[end if found else start :]


def padding_start(text: str, end: int, padding: str) -> int:
    """Where the white space before `end` starts, as far as it could be the template's."""
    start = end
    while start > max(0, end - len(padding)) and text[start - 1] in padding:
        start -= 1
    return start
