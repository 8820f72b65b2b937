"""Learns in which shapes a chat template wants past tool calls, their results and reasoning."""

import re
from dataclasses import replace
from typing import Any

from plimsoll_router.config import ReasoningPlace, TemplateTraits
from plimsoll_router.errors import RequestError
from plimsoll_router.frontend.text.call_ids import new_call_id
from plimsoll_router.frontend.text.conversation import Chat, Message, Tracer
from plimsoll_router.frontend.text.past_calls import fit_calls
from plimsoll_router.frontend.text.template import Rendered, RenderError, Template
from plimsoll_router.frontend.text.variables import template_variables

REASONING_WORDS = re.compile("think|thought|reason", re.IGNORECASE)
_LONGEST_PROMPT = 10**6
_ID_LENGTHS = (None, *range(1, 65))

_NAME, _ID, _VALUE, _OTHER_VALUE = "tide_table", new_call_id("probe", None), "Oslo", "Bergen"
_REASONING = "Look it up"
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"port": _VALUE}}}
_OTHER_CALL = _CALL | {"id": "2", "function": {"name": _NAME, "arguments": {"port": _OTHER_VALUE}}}

USER = Message("user", ["When is high tide"])
ASSISTANT = Message("assistant", ["At noon"])
CALLING = Message("assistant", [], [_CALL])
RESULT = Message("tool", ["Noon"], extras={"tool_call_id": _ID})


def _tool(port: dict[str, Any], **others: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"port": port}, "required": ["port"], **others}
    function = {"name": _NAME, "description": "High tide", "parameters": schema}
    return {"type": "function", "function": function}


TOOL = _tool({"type": "string", "description": "Where"})


def try_rendering(
    template: Template, chat: Chat, traits: TemplateTraits, tracer: Tracer | None = None
) -> Rendered | None:
    """None if the template refuses the conversation."""
    variables = template_variables(fit_calls(chat, traits), traits, tracer)
    try:
        return template.render(variables, _LONGEST_PROMPT)
    except (RenderError, RequestError):
        return None


def probe_tool_use(template: Template, traits: TemplateTraits) -> TemplateTraits:
    """Returns `traits` with what is found."""
    prober = _ToolProber(template, traits)
    prober.find_whether_reasoning_is_needed()
    prober.find_shape_of_calls()
    if prober.traits.renders_calls:
        prober.find_limits_on_calls()
    prober.find_place_of_reasoning()
    prober.find_whether_definitions_show()
    return prober.traits


class _ToolProber:
    def __init__(self, template: Template, traits: TemplateTraits) -> None:
        self._template = template
        self.traits = traits

    def find_whether_reasoning_is_needed(self) -> None:
        turns, needing = [USER, ASSISTANT, USER], replace(self.traits, needs_reasoning=True)
        if not self._text(turns) and self._text(turns, needing):
            self.traits = needing

    def find_shape_of_calls(self) -> None:
        for length in _ID_LENGTHS:
            shapes = [
                replace(
                    self.traits,
                    id_length=length,
                    arguments_are_text=are_text,
                    empty_content_is_null=is_null,
                )
                for are_text in (False, True)
                for is_null in (False, True)
            ]
            is_accepted = False
            for messages in [USER, CALLING, RESULT], [USER, CALLING]:
                texts = [(self._text(messages, shape), shape) for shape in shapes]
                if showing := [(text, shape) for text, shape in texts if _VALUE in text]:
                    self.traits = min(showing, key=lambda each: _faults(each[0]))[1]
                    return
                is_accepted |= any(text for text, _ in texts)
            if is_accepted:
                break
        self.traits = replace(self.traits, renders_calls=False)

    def find_limits_on_calls(self) -> None:
        one = self._round(CALLING).partition(USER.text)[2]
        two = self._round(CALLING._replace(calls=[_CALL, _OTHER_CALL]))
        with_content = self._round(CALLING._replace(parts=ASSISTANT.parts))
        chat = Chat([USER, CALLING], add_generation_prompt=False, tools=[TOOL])
        plain, traced = (
            try_rendering(self._template, chat, self.traits, tracer)
            for tracer in (None, Tracer(self.traits))
        )
        # Where a template writes such ids itself, the results still need them.
        shows_only_id = _ID in one and _NAME not in one.partition(_VALUE)[0]
        self.traits = replace(
            self.traits,
            one_call_per_message=not (_VALUE in two and _OTHER_VALUE in two),
            content_follows_results=ASSISTANT.text in with_content.partition(RESULT.text)[2],
            ids_hold_names=shows_only_id or f"functions.{_NAME}:0" in one,
            checks_tool_names=plain is not None and traced is None,
        )

    def find_place_of_reasoning(self) -> None:
        extras = {"reasoning": _REASONING, "reasoning_content": _REASONING}
        answering, calling = (each._replace(extras=extras) for each in (ASSISTANT, CALLING))
        names = self._template.strings | self._template.attributes
        fields = (name for name in names if name.isidentifier() and REASONING_WORDS.search(name))
        places: list[str | ReasoningPlace] = ["reasoning_content", *sorted(fields), "tool_plan"]
        for place in *places, ReasoningPlace.PART:
            traits = replace(self.traits, reasoning_place=place)
            texts = self._round(calling, traits), self._text([USER, answering], traits)
            # A template that does not expect parts may print their list.
            if any(_REASONING in text and not re.search("thinking['\"]:", text) for text in texts):
                with_all = self._round(calling._replace(parts=ASSISTANT.parts), traits)
                refuses = bool(texts[0]) and not with_all
                self.traits = replace(traits, refuses_reasoning_with_content=refuses)
                return
        # If the template writes marks of reasoning into each turn, the model's would double them.
        turn = self._text([USER, ASSISTANT]).partition(USER.text)[2].partition(ASSISTANT.text)[0]
        if not REASONING_WORDS.search(turn):
            self.traits = replace(self.traits, reasoning_place=ReasoningPlace.CONTENT)

    def find_whether_definitions_show(self) -> None:
        definitions = {"$defs": {"Port": {"type": "string", "enum": [_VALUE]}}}
        chat = Chat([USER], tools=[_tool({"$ref": "#/$defs/Port"}, **definitions)])
        rendered = try_rendering(self._template, chat, self.traits)
        shows = rendered is not None and _VALUE in rendered.text
        self.traits = replace(self.traits, shows_definitions=shows)

    def _round(self, calling: Message, traits: TemplateTraits | None = None) -> str:
        """Without the results, if the template refuses those."""
        results = [RESULT._replace(extras={"tool_call_id": call["id"]}) for call in calling.calls]
        return self._text([USER, calling, *results], traits) or self._text([USER, calling], traits)

    def _text(self, messages: list[Message], traits: TemplateTraits | None = None) -> str:
        """Empty if the template refuses the conversation."""
        for tools in [TOOL], None:
            is_open = messages[-1].role != "assistant"
            chat = Chat(messages, is_open, variables={"enable_thinking": True}, tools=tools)
            if rendered := try_rendering(self._template, chat, traits or self.traits):
                return rendered.text
        return ""


def _faults(text: str) -> tuple[bool, bool, int, int]:
    """Orders the renderings of one call, the best first."""
    is_quoted_twice = f'\\"{_VALUE}\\"' in text
    is_python = f"{{'port': '{_VALUE}'}}" in text
    # Empty content may be given a turn of its own, after the one with the call.
    turns = len(re.findall("assistant", text.partition(_VALUE)[2], re.IGNORECASE))
    return is_quoted_twice, is_python, text.count("None") + text.count("null"), turns
