"""From a conversation to its prompt. What a client sends reaches the prompt, or is refused."""

import contextlib
import re

from plimsoll_router.config import TextConfig
from plimsoll_router.errors import ChatTemplateError, InvalidRequestError
from plimsoll_router.frontend.text import rewriting
from plimsoll_router.frontend.text.conversation import (
    ROLES,
    TRACERS_AND_END,
    Chat,
    Item,
    Kind,
    Tracer,
    template_variables,
)
from plimsoll_router.frontend.text.template import Rendered, RenderError, Template
from plimsoll_router.frontend.text.tool_format import OPENING_TAG

# A second system message needs the most: it is merged into the first, then into a user message.
_MOST_REWRITES = 3
_SET_BY_THE_REQUEST = ("messages", "add_generation_prompt", "continue_final_message")


class ChatTemplate:
    def __init__(self, config: TextConfig, max_characters: int) -> None:
        sources, traits = config.chat_templates, config.template_traits
        templates = {
            name: Template(source, config.special_tokens, traits)
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }
        self._default = templates.get("default")
        self._for_tools = templates.get("tool_use", self._default)
        self._knows_tools = self._for_tools is not None and "tools" in self._for_tools.variables
        # Whether tool calls are inside <tool_call> tags, as in the Hermes and Qwen families.
        self.tags_tool_calls = self._knows_tools and OPENING_TAG in sources.get(
            "tool_use", sources.get("default", "")
        )
        self._formats = traits.content_formats
        # Some templates turn a role into a token, as in <|user|>. Other roles are refused.
        names = {re.sub(r"[\W_]", "", token).lower() for token in traits.assembled_tokens}
        self._roles = {*names, *ROLES} if "user" in names else None
        self._reserved = frozenset([*_SET_BY_THE_REQUEST, *config.special_tokens])
        self._max_characters = max_characters

    def render(self, chat: Chat) -> Rendered:
        if reserved := sorted(self._reserved & chat.variables.keys()):
            raise InvalidRequestError("chat_template_kwargs", f"cannot set `{reserved[0]}`")
        self._check_roles(chat)
        if "developer" not in self._template_for(chat).strings:
            chat = rewriting.developer_as_system(chat)
        if chat.tools and (chat.tool_prompt or not self._knows_tools):
            chat = rewriting.add_tool_text(chat, lists_tools=not self._knows_tools)
        try:
            chat = self._with_nothing_missing(chat)
            variables = template_variables(chat, self._formats)
            return self._template_for(chat).render(variables, self._max_characters)
        except RenderError as error:
            detail = Tracer.remove_from(str(error))
        raise ChatTemplateError("messages", "were refused by the model's chat template", detail)

    def _check_roles(self, chat: Chat) -> None:
        for message in chat.messages:
            if self._roles is not None and message.role not in self._roles:
                raise ChatTemplateError(
                    f"messages.{message.position}.role",
                    "is a role for which the model has no token",
                    f"{message.role!r:.40}",
                )

    def _template_for(self, chat: Chat) -> Template:
        template = self._for_tools if chat.tools else self._default
        if template is None:
            raise ChatTemplateError("messages", "cannot be used: the model has no chat template")
        return template

    def _with_nothing_missing(self, chat: Chat) -> Chat:
        """Each request is checked, since what a template drops depends on the order of roles."""
        missing = self._missing(chat)
        if not missing:
            return chat
        with contextlib.suppress(RenderError):
            return self._rewritten(chat, missing)
        # The template refuses the moved messages, as when it insists on alternating roles.
        with contextlib.suppress(RenderError):
            plain = rewriting.tool_use_as_text(chat, self.tags_tool_calls)
            return self._rewritten(plain, self._missing(plain))
        raise _refusal(chat, missing[0])

    def _rewritten(self, chat: Chat, missing: list[Item]) -> Chat:
        for _ in range(_MOST_REWRITES):
            rewritten = rewriting.rewrite(chat, set(missing), self.tags_tool_calls)
            if rewritten == chat:
                break
            chat, missing = rewritten, self._missing(rewritten)
        if missing:
            raise _refusal(chat, missing[0])
        return chat

    def _missing(self, chat: Chat) -> list[Item]:
        tracer = Tracer()
        variables = template_variables(chat, self._formats, tracer)
        found = self._template_for(chat).render(
            variables, self._max_characters, tracer.characters, only=TRACERS_AND_END
        )
        return tracer.missing_from(found.text)


def _refusal(chat: Chat, item: Item) -> ChatTemplateError:
    field = item.kind.value.format(item.number)
    problem, detail = "would not reach the model, because its chat template leaves it out", ""
    if item.kind in (Kind.CONTENT, Kind.CALLS):
        message = chat.messages[item.number]
        field = item.kind.value.format(message.position)
        detail = f"the message's role is {message.role!r:.40}"
    return ChatTemplateError(field, problem, detail)
