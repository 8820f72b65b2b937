"""Tools: their definitions for the template, and the grammar that holds calls to their schemas.

A call is always written `{"name": ..., "arguments": {...}}`, inside `<tool_call>` tags if the
model's template uses those. "parameters" is allowed in place of "arguments", for Llama 3.
"""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.api.body import Body
from plimsoll_router.frontend.api.openai.tool_calls import Framing
from plimsoll_router.frontend.requests.constraint import Constraint, json_rule, literal
from plimsoll_router.frontend.requests.json_input import parse_json
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.text.tool_format import CLOSING_TAG, OPENING_TAG, to_json

MAX_TOOLS = 128


class Function(Body):
    # With the length in it, this pattern would take 12 MiB, since \w covers all of Unicode.
    name: str = Field(pattern=r"^[\w.:\- ]+$", max_length=128)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = Field(None, description="TGI's name for `parameters`.")

    @property
    def schema_of_arguments(self) -> dict[str, Any]:
        schema = self.parameters or self.arguments or {"properties": {}}
        if schema.get("type", "object") != "object":
            problem = "has a function whose parameters are not an object"
            raise InvalidRequestError("tools", problem, self.name)
        # A function takes no argument that it does not name, unless its schema says so.
        names_all = "properties" in schema and not schema.keys() & {
            "allOf",
            "anyOf",
            "oneOf",
            "$ref",
        }
        closed = {"additionalProperties": False} if names_all else {}
        return {"type": "object", **closed, **schema}


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    # Templates print a tool as it was sent, so its keys have to stay in their order.
    _as_sent: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, validate: Any) -> Any:
        tool = validate(data)
        tool._as_sent = data
        return tool

    @property
    def as_sent(self) -> dict[str, Any]:
        """The tool as it was sent, but with TGI's `arguments` renamed to `parameters`."""
        function = self._as_sent["function"]
        if self.function.arguments is None or self.function.parameters is not None:
            return self._as_sent
        renamed = {key: value for key, value in function.items() if key != "arguments"}
        return self._as_sent | {"function": renamed | {"parameters": function["arguments"]}}


class PastFunction(Body):
    name: str
    arguments: str | dict[str, Any] = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, value: str | dict[str, Any]) -> dict[str, Any]:
        """The API has a string where templates expect an object."""
        if isinstance(value, dict):
            return value
        try:
            return parse_json(value.encode() or b"{}", "The string")
        except InvalidRequestError as error:
            raise ValueError(f"must hold a JSON object. {error}") from None


class PastCall(Body):
    id: str | int | None = None
    type: str = "function"
    function: PastFunction

    def for_template(self) -> dict[str, Any]:
        """Unlike `model_dump`, this does not copy all that is inside the arguments."""
        fields: dict[str, Any] = {} if self.id is None else {"id": self.id}
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return fields | {"type": self.type, "function": function}


class Toolbox:
    def __init__(
        self,
        model: Model,
        tools: list[Tool],
        choice: str | dict[str, Any] | None,
        is_parallel: bool,
    ) -> None:
        self._model = model
        self._tools = tools
        self._is_parallel = is_parallel
        self.is_optional = choice in (None, "auto")
        self._callable = self._choose(choice)

    @property
    def is_active(self) -> bool:
        return bool(self._callable)

    @property
    def is_tagged(self) -> bool:
        return self._model.chat.tags_tool_calls

    @property
    def framing(self) -> Framing | None:
        if not self.is_active:
            return None
        openings = map(_opening, self._callable) if self.is_optional else [""]
        return Framing(self.is_tagged, tuple(openings))

    @property
    def for_template(self) -> list[dict[str, Any]] | None:
        return [tool.as_sent for tool in self._tools] if self.is_active else None

    def constraint(self) -> Constraint | None:
        if not self.is_active:
            return None
        calls = [f"call_{index}" for index in range(len(self._callable))]
        rules = [*self._outer_rules(), f"call: {' | '.join(calls)}"]
        # Whitespace may begin content or a call, which a lexer decides only within a terminal.
        lead = "/\\s*/ " if self.is_optional and not self.is_tagged else ""
        for call, tool in zip(calls, self._callable, strict=True):
            name = f"{_opening(tool)}, "
            # If calling is optional, one unsupported keyword should not fail the whole request.
            arguments = json_rule("tools", tool.function.schema_of_arguments, self.is_optional)
            heads = " | ".join(literal(f'{name}"{key}": ') for key in ("arguments", "parameters"))
            rules.append(f"{call.upper()}: {lead}({heads})")
            rules.append(f'{call}: {call.upper()} {call}_arguments "}}"')
            rules.append(f"{call}_arguments: {arguments}")
        return Constraint("tools", "lark", "\n".join(rules))

    def _outer_rules(self) -> list[str]:
        """The rules around `call`. `words` is any text that CallParser takes for content."""
        if not self.is_tagged:
            if not self.is_optional:
                return ["start: call"]
            openings = " | ".join(literal(_opening(tool)) for tool in self._callable)
            return ["start: words | call", *self._words(f"/\\s*/ ({openings}) ANY")]
        opening, closing = self._tag(OPENING_TAG), self._tag(CLOSING_TAG)
        rules = [f'body: "\\n"? call "\\n"? {closing}', f'more: "\\n"? {opening} body']
        calls = "body more*" if self._is_parallel else "body"
        if not self.is_optional:
            return [f"start: {opening} {calls if len(self._callable) > 1 else 'body'}", *rules]
        # A tag that is plain text must end the content before it, which takes a lazy rule.
        lead = f"lead[lazy]: ANY {opening}" if opening.startswith('"') else f"lead: words {opening}"
        words = self._words(f"ANY {literal(OPENING_TAG)} ANY")
        return [f"start: words | lead {calls}", lead, *words, *rules]

    def _words(self, but: str) -> list[str]:
        # Tokens such as <think> are not text to llguidance, so they have to be named.
        marks = self._model.tokenizer.marks
        ids = ",".join(
            str(token) for text, token in marks.items() if text not in (OPENING_TAG, CLOSING_TAG)
        )
        rule = f"words: TEXT? (<[{ids}]> TEXT?)*" if ids else "words: TEXT?"
        return [rule, "ANY: /(?s:.*)/", f"TEXT: /(?s:.+)/ & ~({but})"]

    def _tag(self, text: str) -> str:
        token = self._model.tokenizer.added_token(text)
        return literal(text) if token is None else f"<[{token}]>"

    def _choose(self, choice: str | dict[str, Any] | None) -> list[Tool]:
        by_name = {tool.function.name: tool for tool in self._tools}
        if not len(by_name) == len(self._tools) <= MAX_TOOLS:
            raise InvalidRequestError("tools", f"takes at most {MAX_TOOLS}, with different names")
        if choice == "none":
            return []
        if self.is_optional or (choice == "required" and self._tools):
            return self._tools
        function = choice.get("function") if isinstance(choice, dict) else {"name": choice}
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or name not in by_name:
            problem = "must be none, auto, required with some `tools`, or name one of them"
            raise InvalidRequestError("tool_choice", problem)
        return [by_name[name]]


def _opening(tool: Tool) -> str:
    return f'{{"name": {to_json(tool.function.name)}'
