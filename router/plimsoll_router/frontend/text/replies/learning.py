"""Learns a reply's format by rendering small conversations, and seeing what surrounds each part."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from plimsoll_router.frontend.text.replies import known, mentions
from plimsoll_router.frontend.text.replies.call_learning import learn_calls
from plimsoll_router.frontend.text.replies.probes import CONTENT, NAMES, REASONING, Prober, call
from plimsoll_router.frontend.text.replies.syntax import Enclosure, Syntax
from plimsoll_router.frontend.text.template import Template
from plimsoll_router.reply_format import CallFormat, ReplyFormat

_HARMONY_MARKS = ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>")
_LONGEST_MARK = 80


class Learnt(NamedTuple):
    format: ReplyFormat
    # Set if the template renders calls in a way that cannot be described.
    problem: str | None = None


def learn(
    template: Template, added_tokens: Collection[str], end_tokens: Collection[str], source: str
) -> Learnt:
    prober = Prober(template, added_tokens, end_tokens)
    with_reasoning = next(_with_reasoning(prober, CONTENT), "")
    if all(mark in with_reasoning + source for mark in _HARMONY_MARKS):
        return Learnt(_without_end_tokens(known.HARMONY, end_tokens))
    mentioned = mentions.reasoning(source, added_tokens)
    reasoning = _rendered_reasoning(prober) or mentioned
    marks = _marks_of(reasoning, added_tokens)
    content = _content(prober, marks)
    if reasoning is not None:
        reasoning = _without_suffix(reasoning, content.partition("$content")[0])
    calls, problem = learn_calls(prober, content, _marks_of(reasoning, added_tokens))
    if calls is None:
        calls = mentions.calls(source, added_tokens, knows_tools="tools" in template.variables)
    return Learnt(ReplyFormat(reasoning, (content,), calls), problem)


def _without_end_tokens(form: ReplyFormat, end_tokens: Collection[str]) -> ReplyFormat:
    calls: CallFormat = form.calls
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
        if text and REASONING in text and "'thinking':" not in text:
            yield text


def _rendered_reasoning(prober: Prober) -> str | None:
    for text in _with_reasoning(prober, CONTENT):
        before, _, after = text.partition(REASONING)
        closing, has_content, _ = after.partition(CONTENT)
        if has_content and closing.strip() and (opening := _reasoning_opening(prober, before)):
            return f"{opening}$reasoning{closing}"
    # Some templates show reasoning only beside calls.
    for text in _with_reasoning(prober, "", tool_calls=[call(0, {})]):
        before, _, after = text.partition(REASONING)
        mark = "".join(prober.atoms(after.lstrip())[:1])
        found = re.match(rf"\s*{re.escape(mark)}\s*", after)
        opening = _reasoning_opening(prober, before)
        if opening and found and NAMES[0] in after and prober.is_mark(mark):
            return f"{opening}$reasoning{found[0]}"
    return None


def _reasoning_opening(prober: Prober, before: str) -> str | None:
    plain = prober.reply({"content": CONTENT}, thinks=True) or ""
    opening = before[len(prober.common_prefix(before, plain)) :]
    if not any(map(prober.is_mark, prober.atoms(opening))):
        # The template opens reasoning also where there is none, or not with a tag.
        atoms = prober.atoms(before)
        marks = [index for index, atom in enumerate(atoms) if prober.is_mark(atom)]
        if not opening.strip() and marks:
            opening = "".join(atoms[marks[-1] :])
    opening = opening.lstrip()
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


def _without_suffix(reasoning: str, content_opening: str) -> str:
    shorter = reasoning.removesuffix(content_opening)
    return shorter if shorter.partition("$reasoning")[2].strip() else reasoning
