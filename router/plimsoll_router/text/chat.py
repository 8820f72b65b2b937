"""The model's chat template, run in a sandbox, with the helpers that transformers gives it."""

import gc
import json
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from plimsoll_proto.errors import StartError
from plimsoll_router.errors import ChatTemplateError
from plimsoll_router.text.config import TextConfig

# Marks where an unfinished last message ends. Private-use characters survive `trim` and `tojson`.
_END_MARK = "\ue000\ue001\ue000"
_YOUNG_COLLECTIONS_FOR_A_FULL_ONE = 1000


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None


class _Witness:
    """Lives as long as a template's variables do.

    After a macro or an error, Jinja leaves them in a cycle. The collector counts objects and not
    bytes, so it would let hundreds of MiB of messages gather.
    """


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, config: TextConfig, max_characters: int) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        try:
            self._templates = {
                name: environment.from_string(source)
                for name, source in config.chat_templates.items()
            }
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"The model's chat template does not compile: {error}") from None
        sources = config.chat_templates
        self._for_tools = "tool_use" if "tool_use" in sources else "default"
        source = sources.get(self._for_tools, "")
        self.knows_tools = "tools" in find_undeclared_variables(environment.parse(source))
        # As in the Hermes and Qwen families.
        self.tags_tool_calls = self.knows_tools and "<tool_call>" in source
        self._special_tokens = config.special_tokens
        self._max_characters = max_characters

    def render(self, chat: Chat) -> str:
        if "default" not in self._templates:
            raise ChatTemplateError("messages", "cannot be used: the model has no chat template")
        witness = _Witness()
        is_held = weakref.ref(witness)
        try:
            return self._render(chat, witness)
        except Exception as error:  # a template is a program, and may fail in any way
            problem = f"were refused by the model's chat template: {str(error)[:500]}"
        finally:
            del witness
            _collect_while(is_held)
        raise ChatTemplateError("messages", problem)

    def _render(self, chat: Chat, witness: _Witness) -> str:
        messages = chat.messages
        if chat.continue_final_message:
            last = messages[-1]
            messages = [*messages[:-1], last | {"content": last["content"] + _END_MARK + " "}]
        variables = {
            "tools": chat.tools,
            "documents": None,
            **self._special_tokens,
            **chat.variables,
            "messages": messages,
            "add_generation_prompt": chat.add_generation_prompt,
            "plimsoll witness": witness,  # which no template can name
        }
        template = self._templates[self._for_tools if chat.tools else "default"]
        parts, length = [], 0
        for part in template.generate(variables):
            parts.append(part)
            length += len(part)
            if length > self._max_characters:
                raise ValueError(f"the prompt passes {self._max_characters} characters")
        text = "".join(parts)
        if not chat.continue_final_message:
            return text
        end = text.rindex(_END_MARK)
        # A template that trimmed the space after the mark would have trimmed the message too.
        return text[:end] if text.startswith(" ", end + len(_END_MARK)) else text[:end].rstrip()


def _collect_while(is_held: Callable[[], object]) -> None:
    """Young objects first, which is quick and nearly always enough."""
    # Python's own schedule for the older ones does not advance while this keeps the young few.
    is_overdue = gc.get_count()[1] >= _YOUNG_COLLECTIONS_FOR_A_FULL_ONE
    for generation in range(2 if is_overdue else 0, 3):
        if is_held() is not None:
            gc.collect(generation)
