"""Learns a reply's format by rendering small conversations, and seeing what surrounds each part."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from plimsoll_router.config import TemplateTraits
from plimsoll_router.frontend.text.replies import known, mentions
from plimsoll_router.frontend.text.replies.call_learning import learn_calls
from plimsoll_router.frontend.text.replies.probes import CONTENT, NAMES, REASONING, Prober, call
from plimsoll_router.frontend.text.replies.syntax import Enclosure, Syntax
from plimsoll_router.frontend.text.template import Template
from plimsoll_router.frontend.text.tool_probing import REASONING_WORDS
from plimsoll_router.reply_format import ReplyFormat

_HARMONY_MARKS = ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>")
_LONGEST_MARK = 80


class Learnt(NamedTuple):
    format: ReplyFormat
    # Set if the template renders calls in a way that cannot be described.
    problem: str | None = None


def learn(
    source: str,
    special_tokens: Mapping[str, str],
    traits: TemplateTraits,
    added_tokens: Collection[str],
    end_tokens: Collection[str],
) -> Learnt:
    template = Template(source, special_tokens, TemplateTraits())
    prober = Prober(template, traits, added_tokens, end_tokens)
    with_reasoning = next(_with_reasoning(prober, CONTENT), "")
    if all(mark in with_reasoning + source for mark in _HARMONY_MARKS):
        return Learnt(_without_end_tokens(known.HARMONY, end_tokens))
    mentioned = mentions.reasoning(
        source, added_tokens, list(map(prober.generation_prompt, [True, False]))
    )
    # Each of the two is told from the other by what is known of that.
    content = _content(
        prober, _marks_of(_rendered_reasoning(prober, "") or mentioned, added_tokens)
    )
    reasoning = _rendered_reasoning(prober, content.partition("$content")[0]) or mentioned
    calls, problem = learn_calls(prober, content, _marks_of(reasoning, added_tokens))
    if calls is None:
        calls = mentions.calls(source, added_tokens, knows_tools="tools" in template.variables)
    return Learnt(ReplyFormat(reasoning, (content,), calls), problem)


def _without_end_tokens(form: ReplyFormat, end_tokens: Collection[str]) -> ReplyFormat:
    calls = form.calls
    is_end = calls.end_of_turn in end_tokens
    return replace(form, calls=replace(calls, end_of_turn="")) if is_end else form


def _with_reasoning(prober: Prober, content: str, **fields: Any) -> Iterator[str]:
    """The renderings that show the reasoning. Templates take it from many places."""
    names = "reasoning_content", "reasoning", "thinking", "thought", "tool_plan"
    parts = [{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": content}]
    for message in (
        {"content": content, **dict.fromkeys(names, REASONING)},
        {"content": parts[: 1 + bool(content)]},
    ):
        text = prober.reply(message | fields, thinks=True)
        # A template that does not expect parts may print their list.
        if text and REASONING in text and not re.search("thinking['\"]:", text):
            yield text


def _rendered_reasoning(prober: Prober, content_opening: str) -> str | None:
    for text in _with_reasoning(prober, CONTENT):
        before, _, after = text.partition(REASONING)
        closing, has_content, _ = after.partition(CONTENT)
        closing = closing.removesuffix(content_opening)
        opening = _reasoning_opening(prober, before, content_opening, closing)
        if has_content and closing.strip() and opening:
            return f"{opening}$reasoning{closing}"
    # Some templates show reasoning only beside calls.
    for text in _with_reasoning(prober, "", tool_calls=[call(0, {})]):
        before, _, after = text.partition(REASONING)
        mark = "".join(prober.atoms(after.lstrip())[:1])
        found = re.match(rf"\s*{re.escape(mark)}\s*", after)
        opening = _reasoning_opening(prober, before, content_opening, mark)
        if opening and found and NAMES[0] in after and prober.is_mark(mark):
            return f"{opening}$reasoning{found[0]}"
    return None


def _reasoning_opening(
    prober: Prober, before: str, content_opening: str, closing: str
) -> str | None:
    plain = (prober.reply({"content": CONTENT}, thinks=True) or "").partition(CONTENT)[0]
    opening = before[prober.start_of_difference(before, plain, content_opening) :].lstrip()
    if not opening:
        # The template opens reasoning also where there is none. Taking the turn's own opening for
        # that would make every reply reasoning, so the mark has to be named so, or to be closed.
        atoms = prober.atoms(before)
        ends = ("".join(atoms[at:]) for at in range(len(atoms))[::-1] if prober.is_mark(atoms[at]))
        fitting = (
            each
            for each in islice(ends, 2)
            if REASONING_WORDS.search(each) or closing.strip() in mentions.closings(each.strip())
        )
        opening = next(fitting, "")
    return opening if 0 < len(opening) <= _LONGEST_MARK else None


def _marks_of(reasoning: str | None, tokens: Collection[str]) -> Enclosure | None:
    return Syntax(ReplyFormat(reasoning), tokens).reasoning


def _content(prober: Prober, reasoning: Enclosure | None) -> str:
    """What the template puts around content, and the model has to write itself."""
    before, has_content, after = (prober.reply({"content": CONTENT}) or "").partition(CONTENT)
    prompt = prober.generation_prompt()
    shared = len(prober.common_prefix(prompt, before))
    if not has_content or prober.after_reasoning(prompt[shared:], reasoning).strip():
        return "$content"
    opening = prober.after_reasoning(before[shared:], reasoning).lstrip()
    if not 0 < len(opening) <= _LONGEST_MARK:
        return "$content"
    closing = prober.before_end_token(after)
    return f"{opening}$content{(closing or '').rstrip()}"
