"""The small conversations from which a reply's format is learnt, and how they are compared."""

import re
from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Any

from plimsoll_router.config import TemplateTraits
from plimsoll_router.errors import RequestError
from plimsoll_router.frontend.text.replies.patterns import spelling
from plimsoll_router.frontend.text.replies.syntax import Enclosure
from plimsoll_router.frontend.text.replies.writing import to_json
from plimsoll_router.frontend.text.template import RenderError, Template

# Words that no template has. Keys are in alphabetical order, since some templates sort them.
QUESTION, CONTENT, REASONING = "Qzquestion", "Qzcontent", "Qzreasoning"
NAMES = ("qz_first", "qz_second")
KEYS = ("qz_akey", "qz_bkey")
_LONGEST_PROMPT = 10**6
_TAG = r"</?[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"


def call(number: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": NAMES[number], "arguments": arguments}}


def _tool(name: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": "Any"} for key in KEYS}
    schema = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "Any", "parameters": schema}
    return {"type": "function", "function": function}


class Prober:
    def __init__(
        self,
        template: Template,
        traits: TemplateTraits,
        added_tokens: Collection[str],
        end_tokens: Collection[str],
    ) -> None:
        self._template, self._traits, self._end_tokens = template, traits, end_tokens
        self.added_tokens = added_tokens
        self.ids = [f"{letter}zid".ljust(64, "z")[: traits.id_length or 9] for letter in "qx"]
        written = "\0".join(template.strings)
        self._tokens = {
            token
            for token in [*added_tokens, *end_tokens]
            if re.search(r"[^\w\s]", token) and (token in written or token in end_tokens)
        }
        longest_first = map(re.escape, sorted(self._tokens, key=len, reverse=True))
        self._atom = re.compile("|".join([*longest_first, _TAG, r"\$\w+|</?\w+|\w+|."]), re.DOTALL)

    def reply(self, message: Mapping[str, Any], thinks: bool | None = None) -> str | None:
        """What follows the user's question, if the template renders this reply to it."""
        reply = {"role": "assistant", **message}
        if self._traits.needs_reasoning:
            reply.setdefault("reasoning_content", "")
        if calls := message.get("tool_calls"):
            reply["tool_calls"] = [self._as_wanted(*each) for each in enumerate(calls)]
            if self._traits.empty_content_is_null and not message["content"]:
                reply["content"] = None
        return self._render([reply], thinks)

    def generation_prompt(self, thinks: bool | None = None) -> str:
        return self._render([], thinks) or ""

    def _as_wanted(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function, id_ = call["function"], self.ids[number]
        if self._traits.arguments_are_text:
            function = function | {"arguments": to_json(function["arguments"])}
        if self._traits.ids_hold_names:
            id_ = f"functions.{function['name']}:{number}"
        return {"id": id_} | call | {"function": function}

    def _render(self, replies: list[dict[str, Any]], thinks: bool | None) -> str | None:
        variables = {
            "messages": [{"role": "user", "content": QUESTION}, *replies],
            "add_generation_prompt": not replies,
            "documents": None,
            **({} if thinks is None else {"enable_thinking": thinks, "thinking": thinks}),
        }
        for tools in list(map(_tool, NAMES)), None:
            try:
                text = self._template.render(variables | {"tools": tools}, _LONGEST_PROMPT).text
            except (RenderError, RequestError):
                continue
            if QUESTION not in text:
                return None
            after = text.rpartition(QUESTION)[2]
            return after if tools is None else self._after_tools(after, variables)
        return None

    def _after_tools(self, text: str, variables: dict[str, Any]) -> str:
        """A template may list the tools after the question, or after the reply."""
        if text.count(KEYS[1]) < len(NAMES) or "Any" not in text:
            return text
        try:
            without = self._template.render(variables | {"tools": None}, _LONGEST_PROMPT).text
        except (RenderError, RequestError):
            return text
        return without.rpartition(QUESTION)[2]

    def atoms(self, text: str) -> list[str]:
        """Texts are compared by these, so that no tag or word is cut in two."""
        return self._atom.findall(text)

    def is_mark(self, atom: str) -> bool:
        return atom in self._tokens or re.fullmatch(_TAG, atom) is not None

    def common_prefix(self, first: str, second: str) -> str:
        return "".join(_common(self.atoms(first), self.atoms(second)))

    def common_suffix(self, first: str, second: str) -> str:
        return "".join(_common(self.atoms(first)[::-1], self.atoms(second)[::-1])[::-1])

    def start_of_difference(self, text: str, before_content: str, content_opening: str) -> int:
        """Where `text` leaves a reply of plain content, but never inside that content's opening."""
        start = len(self.common_prefix(text, before_content))
        if content_opening and before_content[start:].strip():
            return min(start, max(0, len(before_content) - len(content_opening)))
        return start

    def before_end_token(self, text: str) -> str | None:
        ends = [at for token in self._end_tokens if (at := text.find(token)) >= 0]
        return text[: min(ends)] if ends else None

    @staticmethod
    def after_reasoning(text: str, reasoning: Enclosure | None) -> str:
        """Templates write the marks of reasoning also where there is none."""
        if reasoning is not None:
            for mark in spelling(reasoning.closing), spelling(reasoning.opening):
                if mark in text:
                    return text.rpartition(mark)[2].lstrip()
        return text


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
