"""Learns how a template writes tool calls, and checks the result by parsing what it renders."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from plimsoll_router.frontend.text.replies.arguments import ArgumentTypes
from plimsoll_router.frontend.text.replies.checking import check_calls
from plimsoll_router.frontend.text.replies.options import ReplyOptions
from plimsoll_router.frontend.text.replies.parser import Kind, ReplyParser
from plimsoll_router.frontend.text.replies.probes import CONTENT, KEYS, NAMES, Prober, call
from plimsoll_router.frontend.text.replies.syntax import Enclosure, Syntax
from plimsoll_router.reply_format import ArgumentFormat, CallFormat, ReplyFormat

_VALUES = ("qzavalue", "qzbvalue")
_NUMBERS = (4711, 4712)
_LONGEST_CLOSING = 100
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEYS[0]}"\s*:\s*"{_VALUES[0]}"\s*\}}')


class _NotUnderstoodError(Exception):
    pass


def learn_calls(
    prober: Prober, content: str, reasoning: Enclosure | None
) -> tuple[CallFormat | None, str | None]:
    """The format. Without one, the reason, unless the template renders no calls at all."""
    learner = _Learner(prober, content, reasoning)
    try:
        return learner.learn() if learner.renders_calls() else None, None
    except _NotUnderstoodError as error:
        return None, str(error)


class _Learner:
    def __init__(self, prober: Prober, content: str, reasoning: Enclosure | None) -> None:
        self._prober, self._reasoning = prober, reasoning
        self._content_opening, _, self._content_closing = content.partition("$content")
        before, _, after = (prober.reply({"content": CONTENT}) or "").partition(CONTENT)
        self._before_content = before
        self._after_content = after.removeprefix(self._content_closing).strip()
        self._end_of_turn = ""

    def renders_calls(self) -> bool:
        return _VALUES[0] in (self._render({KEYS[0]: _VALUES[0]}) or "")

    def learn(self) -> CallFormat:
        arguments = {KEYS[0]: _VALUES[0]}
        single = self._with_slots(self._require(arguments))
        tagged = None if _JSON_ARGUMENTS.search(single) else self._argument_format()
        written = _JSON_ARGUMENTS
        if tagged is not None:
            one = (tagged.string or tagged.value).replace("$key", KEYS[0])
            quoted = _VALUES[0] if tagged.string else f"{tagged.quote}{_VALUES[0]}{tagged.quote}"
            written = re.compile(re.escape(one.replace("$value", quoted)))
        double = self._with_slots(self._render(arguments, arguments) or "")
        form = self._split(written.sub("$arguments", single), written.sub("$arguments", double))
        listed = self._require({KEYS[0]: list(_NUMBERS)})
        form = replace(
            form,
            arguments=tagged,
            is_indented=re.search(rf"{_NUMBERS[0]},\s*\n", listed) is not None,
            end_of_turn=self._end_of_turn,
        )
        form = self._with_content(form, self._require(arguments))
        self._verify(form)
        return form

    def _render(self, *arguments: Mapping[str, Any], content: str = "") -> str | None:
        """Only what the model would write, up to its end token."""
        prober = self._prober
        calls = [call(number, each) for number, each in enumerate(arguments)]
        text = prober.reply({"content": content, "tool_calls": calls})
        if text is None:
            return None
        start = prober.start_of_difference(text, self._before_content, self._content_opening)
        head, name, rest = text[start:].partition(NAMES[0])
        text = prober.after_reasoning(head, self._reasoning) + name + rest
        ended = prober.before_end_token(text)
        if self._after_content and self._after_content in (ended or text):
            return (ended or text).rpartition(self._after_content)[0].strip()
        if ended is not None:
            return ended.strip()
        *others, last = prober.atoms(text.strip()) or [""]
        if self._after_content and prober.is_mark(last):
            self._end_of_turn = last
            return "".join(others).strip()
        return text.strip()

    def _require(self, *arguments: Mapping[str, Any]) -> str:
        if (text := self._render(*arguments)) is None:
            raise _NotUnderstoodError("it fails on some arguments")
        return text

    def _with_slots(self, text: str) -> str:
        for name, id_ in zip(NAMES, self._prober.ids, strict=True):
            text = text.replace(name, "$name").replace(id_, "$id")
        return text

    def _split(self, single: str, double: str) -> CallFormat:
        """What two calls have in common is a call. The rest opens, separates or closes them."""
        prober = self._prober
        if single.count("$arguments") != 1:
            raise _NotUnderstoodError("it writes the arguments twice, or not in one piece")
        head, tail = single.split("$arguments")
        if len(tail) > _LONGEST_CLOSING:
            raise _NotUnderstoodError("it is not clear where the calls end")
        if double.count("$arguments") != 2:
            return CallFormat((single,))
        between = double.split("$arguments")[1]
        # A number that differs between the first call and the second is their index.
        for first, second in ("0", "1"), ("1", "2"):
            number = r"(?<![\w$]){}(?![\w$])"
            if re.search(number.format(first), head) and re.search(number.format(second), between):
                head = re.sub(number.format(first), "$index", head)
                between = re.sub(number.format(second), "$index", between)
                break
        call_tail = prober.common_prefix(tail, between).rstrip()
        call_head = prober.common_suffix(head, between[len(call_tail) :]).lstrip()
        if "$name" in single and "$name" not in call_head + call_tail:
            return CallFormat((single,))
        return CallFormat(
            (f"{call_head}$arguments{call_tail}",),
            opening=head[: len(head) - len(call_head)],
            separator=between[len(call_tail) : len(between) - len(call_head)],
            closing=tail[len(call_tail) :],
        )

    def _argument_format(self) -> ArgumentFormat:
        value, separator = self._argument(_NUMBERS)
        string: str | None = self._argument(_VALUES)[0]
        nested = re.search(
            rf"\[\s*(\S+?){_VALUES[0]}\1\s*\]", self._require({KEYS[0]: [_VALUES[0]]})
        )
        quote = nested[1] if nested else '"'
        for mark in "\"'":
            if string == value.replace("$value", f"{mark}$value{mark}"):
                # Even if the template writes no escapes, the model has to, to write a quote.
                string, quote = None, mark
        return ArgumentFormat(value, string, separator, quote)

    def _argument(self, values: tuple[Any, Any]) -> tuple[str, str]:
        """The pattern of one argument, and what separates two."""
        prober, text = self._prober, self._require(dict(zip(KEYS, values, strict=True)))
        marks = NAMES[0], KEYS[0], values[0], KEYS[1], values[1]
        found = re.search("(.*?)".join(map(str, marks)) + "(.*)", text, re.DOTALL)
        if found is None:
            raise _NotUnderstoodError("it leaves out a name, a key or a value, or reorders them")
        before, middle, between, _, after = (
            found[1], found[2], found[3].replace(KEYS[0], "$key"), found[4], found[5]
        )  # fmt: skip
        closing = prober.common_prefix(between, after.replace(KEYS[1], "$key"))
        opening = prober.common_suffix(before, between[len(closing) :])
        separator = between[len(closing) : len(between) - len(opening)]
        return f"{opening}$key{middle}$value{closing}", separator

    def _with_content(self, form: CallFormat, calls: str) -> CallFormat:
        text = self._render({KEYS[0]: _VALUES[0]}, content=CONTENT) or ""
        before, has_content, after = text.partition(CONTENT)
        if has_content and before.strip() == calls:
            return replace(form, content_follows=True)
        padding = after.removeprefix(self._content_closing).removesuffix(calls)
        return replace(form, after_content=padding) if has_content and not padding.strip() else form

    def _verify(self, form: CallFormat) -> None:
        try:
            check_calls(form)
        except ValueError as error:
            raise _NotUnderstoodError(str(error)) from None
        syntax = Syntax(ReplyFormat(calls=form), self._prober.added_tokens)
        options = ReplyOptions(syntax, tools=dict.fromkeys(NAMES, ArgumentTypes()), must_call=True)
        samples = [{KEYS[0]: _VALUES[0], KEYS[1]: _NUMBERS[0]}, {}]
        for arguments in [[samples[0]], samples] if form.separator is not None else [samples[:1]]:
            parts = ReplyParser(options).feed(self._require(*arguments), is_last=True)
            parsed = "".join(text for kind, text in parts if kind is Kind.ARGUMENTS)
            if "".join(parsed.split()) != "".join("".join(map(json.dumps, arguments)).split()):
                raise _NotUnderstoodError("its calls do not parse back to their arguments")
