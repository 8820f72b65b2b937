"""For what a template does not render: the marks that its prompt mentions, or that are tokens."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from plimsoll_router.frontend.text.replies import known
from plimsoll_router.frontend.text.tool_probing import REASONING_WORDS
from plimsoll_router.reply_format import JSON_CALLS, CallFormat

_MARK = re.compile(r"<[^<>\s\"'\\{}]{3,40}>|\[/?[A-Z_]{3,40}\]|◁/?\w+▷")
_CALL = re.compile(r"(tool|function).?call", re.IGNORECASE)
_OPENING_WORDS = {"begin": "end", "start": "end", "BEGIN": "END", "START": "END"}


def reasoning(source: str, added_tokens: Collection[str], prompts: Sequence[str]) -> str | None:
    """`prompts` are the template's generation prompts.

    No white space is made up inside the marks. Sent back, the reasoning is then as the model wrote
    it. With a newline that it did not write, SmolLM3 often fails to close its next reasoning.
    """
    written = _MARK.findall(source)
    marks = dict.fromkeys([*written, *added_tokens])
    pairs = [
        (opening, closing)
        for opening in filter(REASONING_WORDS.search, marks)
        for closing in closings(opening)
        if closing in marks
    ]
    if "<think>" in written or "</think>" in written:
        pairs.append(("<think>", "</think>"))
    pairs.sort(key=lambda pair: not any(mark in written for mark in pair))
    if not pairs:
        return None
    opening, closing = pairs[0]

    def space_after(mark: str) -> str | None:
        ends = (prompt.rpartition(mark)[2] for prompt in prompts if mark in prompt)
        return next((end for end in ends if not end.strip()), None)

    after = space_after(closing) or "\n\n"
    return f"{opening}{space_after(opening) or ''}$reasoning{closing}{after}"


def calls(source: str, added_tokens: Collection[str], knows_tools: bool) -> CallFormat:
    if not knows_tools:  # so the prompt is ours
        return JSON_CALLS
    if "<function=" in source and "<parameter=" in source:
        return known.FUNCTION_TAGS
    written = dict.fromkeys(filter(_CALL.search, _MARK.findall(source)))
    for opening in written:
        closing = next((c for c in closings(opening) if c in written or c in added_tokens), "")
        if opening == "<tool_call>" or (closing and f"{opening}[" not in source):
            call = f"{opening}\n{JSON_CALLS.call[0]}\n{closing or '</tool_call>'}"
            return replace(known.JSON_IN_TAGS, call=(call,))
        if "/" not in opening:
            return replace(JSON_CALLS, opening=f"{opening}[", separator=", ", closing=f"]{closing}")
    return JSON_CALLS


def closings(opening: str) -> Iterator[str]:
    """How the closing mark might be spelled."""
    if "/" in opening:
        return
    yield f"{opening[0]}/{opening[1:]}"
    if opening.startswith("<|"):
        yield f"<|/{opening[2:]}"
    for word, opposite in _OPENING_WORDS.items():
        if word in opening:
            yield opening.replace(word, opposite)
