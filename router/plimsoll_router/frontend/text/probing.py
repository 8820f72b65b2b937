"""Learns a chat template's traits, by rendering small conversations before the server starts."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from plimsoll_router.config import ContentFormat, TemplateTraits
from plimsoll_router.frontend.text.conversation import Chat, Item, Kind, Message, Tracer
from plimsoll_router.frontend.text.template import Rendered, Template, any_of
from plimsoll_router.frontend.text.tool_probing import (
    ASSISTANT,
    CALLING,
    REASONING_WORDS,
    RESULT,
    TOOL,
    USER,
    probe_tool_use,
    try_rendering,
)

_SYSTEM = Message("system", ["Be brief"])
# For each role, a conversation in which that role has its usual place.
_CONVERSATIONS = {
    "user": [USER],
    "system": [_SYSTEM, USER],
    "developer": [_SYSTEM._replace(role="developer"), USER],
    "assistant": [USER, ASSISTANT, USER],
    "tool": [USER, CALLING, RESULT],
}
_OTHER_RESULT_ROLES = ("function", "ipython", "observation")


@dataclass(frozen=True)
class Findings:
    traits: TemplateTraits
    # The added tokens in the prompt of a plain conversation.
    usual_tokens: frozenset[str]
    # The control token that ends an assistant's turn.
    end_of_turn: str | None
    # Whether what the checkpoint calls its BOS token opens each turn, as <|im_start|> does.
    bos_opens_turns: bool


def probe(
    sources: Mapping[str, str],
    special_tokens: Mapping[str, str],
    added_tokens: Collection[str],
    control_tokens: Collection[str],
) -> Findings:
    """`control_tokens` are those of `added_tokens` that are known to be: special and end tokens."""
    candidates = frozenset([*control_tokens, *filter(_could_mark_a_turn, added_tokens)])
    default, *others = (
        _Prober(
            Template(sources[name], special_tokens, TemplateTraits(candidates)), candidates, tools
        )
        for name, tools in (("default", None), ("tool_use", [TOOL]))
        if name in sources
    )
    turn_markers = {token for prober in (default, *others) for token in prober.turn_markers()}
    controls = frozenset([*control_tokens, *turn_markers])
    assembled = {token for prober in (default, *others) for token in prober.assembled_tokens()}
    plain = default.text(Chat(_CONVERSATIONS["assistant"])) or default.text(Chat([USER]))
    completed = default.text(Chat([USER, ASSISTANT], add_generation_prompt=False))
    # Some templates leave the last message open, so the token shows only before another.
    end_of_turn = _token_after_assistant(completed, controls) or _token_after_assistant(
        plain, controls
    )
    bos = special_tokens.get("bos_token")
    return Findings(
        traits=replace(
            (default, *others)[-1].traits,
            control_tokens=controls,
            assembled_tokens=frozenset(assembled & controls),
            content_formats=default.traits.content_formats,
            system_goes_last=default.puts_system_last(),
            after_last_message=default.after_last_message(),
        ),
        usual_tokens=frozenset(_tokens_in(plain, added_tokens)),
        end_of_turn=end_of_turn,
        bos_opens_turns=bos is not None and plain.count(bos) >= len(_CONVERSATIONS["assistant"]),
    )


class _Prober:
    def __init__(
        self, template: Template, candidates: frozenset[str], tools: list[dict[str, Any]] | None
    ) -> None:
        self._template = template
        self._tools = tools
        self._candidates = candidates
        self.traits = TemplateTraits()
        for role, messages in _CONVERSATIONS.items():
            if role == "tool":  # a result follows a call, which the template has to accept first
                self.traits = probe_tool_use(template, self.traits)
            working = (each for each in ContentFormat if self._shows(messages, role, each))
            if content_format := next(working, None):
                self.traits = self._with_format(role, content_format)

    def puts_system_last(self) -> bool:
        text = self.text(Chat([_SYSTEM, *_CONVERSATIONS["assistant"]]))
        return text.find(_SYSTEM.text) > text.find(ASSISTANT.text) >= 0

    def after_last_message(self) -> str:
        switches = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]
        texts = (self.text(Chat([USER], variables=each)) for each in switches)
        return max(
            (t.rpartition(USER.text)[2] for t in texts if USER.text in t), key=len, default=""
        )

    def text(self, chat: Chat) -> str:
        """Empty if the template refuses the conversation."""
        rendered = self._render(chat)
        return rendered.text if rendered else ""

    def turn_markers(self) -> set[str]:
        """The tokens around messages, but not those around an assistant's reasoning and calls."""
        turns = [USER, ASSISTANT, USER, ASSISTANT]
        markers = self._tokens([_SYSTEM, *turns]) | self._tokens(turns) | self._tokens([USER])
        if not markers and not self.text(Chat([USER])):
            # It renders none of these, so any token in its source may be a marker.
            markers = _tokens_in("\0".join(self._template.strings), self._candidates)
        without_result = self._tokens([USER]) | self._tokens([USER, CALLING])
        for messages in self._conversations_of_other_roles():
            markers |= self._tokens(messages) - without_result
        # Some open a part of an assistant's turn, and clients send those back in its content.
        return {token for token in markers if not REASONING_WORDS.search(token)}

    def assembled_tokens(self) -> Iterator[str]:
        """The tokens that are in a prompt without being whole in the template's source."""
        thinking = ASSISTANT._replace(extras={"reasoning_content": "Look", "reasoning": "Look"})
        chats = [
            *map(Chat, [*_CONVERSATIONS.values(), *self._conversations_of_other_roles()]),
            Chat([USER, thinking], add_generation_prompt=False),
            Chat(_CONVERSATIONS["tool"], tools=[TOOL]),
            Chat([USER], documents=[{"doc_id": "1", "title": "Tides", "text": "Noon"}]),
            *(Chat([USER], variables={"enable_thinking": thinks}) for thinks in (True, False)),
        ]
        for rendered in filter(None, map(self._render, chats)):
            present = any_of(_tokens_in(rendered.text, self._candidates))
            for token in present.finditer(rendered.text):
                if token.start() not in rendered.starts:
                    yield token[0]

    def _conversations_of_other_roles(self) -> Iterator[list[Message]]:
        yield _CONVERSATIONS["developer"]
        for role in "tool", *_OTHER_RESULT_ROLES:
            for asking in CALLING, ASSISTANT:
                yield [USER, asking, RESULT._replace(role=role), ASSISTANT, USER]

    def _tokens(self, messages: list[Message]) -> set[str]:
        """But not those that the template's opening instructions only mention."""
        text = self.text(Chat(messages, add_generation_prompt=False))
        opening, _, rest = text.partition(messages[0].text)
        words = opening.split()
        return _tokens_in(" ".join([*words[:1], *words[-1:], rest]), self._candidates)

    def _shows(self, messages: list[Message], role: str, content_format: ContentFormat) -> bool:
        """Whether both parts of a message of that role reach the prompt, in that format."""
        number = next(i for i, message in enumerate(messages) if message.role == role)
        messages = list(messages)
        messages[number] = messages[number]._replace(parts=["First", "Second"])
        tracer = Tracer(self.traits)
        rendered = self._render(Chat(messages), self._with_format(role, content_format), tracer)
        # A template that does not expect parts may print their list as Python would.
        if rendered is None or "'text':" in rendered.text:
            return False
        return Item(Kind.CONTENT, number) not in tracer.missing_from(rendered.text)

    def _with_format(self, role: str, content_format: ContentFormat) -> TemplateTraits:
        formats = self.traits.content_formats | {role: content_format}
        return replace(self.traits, content_formats=formats)

    def _render(
        self, chat: Chat, traits: TemplateTraits | None = None, tracer: Tracer | None = None
    ) -> Rendered | None:
        chat = replace(chat, tools=chat.tools or self._tools)
        return try_rendering(self._template, chat, traits or self.traits, tracer)


def _token_after_assistant(text: str, tokens: Collection[str]) -> str | None:
    after = text.partition(ASSISTANT.text)[2].lstrip()
    return max((token for token in tokens if after.startswith(token)), key=len, default=None)


def _could_mark_a_turn(token: str) -> bool:
    """Vocabularies also have added tokens for white space, punctuation and words."""
    return bool(re.search(r"[^\W_]", token) and re.search(r"[^\w\s]", token))


def _tokens_in(text: str, tokens: Collection[str]) -> set[str]:
    return set(any_of(token for token in tokens if token in text).findall(text))
