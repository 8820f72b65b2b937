"""The Jinja environment of chat templates, which counts their work and stops them at a limit.

A template is a program, and real ones are quadratic: for each message they scan all later
messages, or copy all the text so far. Work is counted in steps, so the same request always gets
the same result. A step takes about as long as one turn of a short loop.
"""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from plimsoll_router.errors import ChatTemplateError
from plimsoll_router.frontend.text.allowance import current_allowance
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled

# The variable that holds the Meter. No template can name it, because it has a space in it.
METER = "work meter"

_STEPS_PER_CALL, _STEPS_PER_MACRO_CALL = 4, 16
# For copying or searching a string, and a list.
_CHARACTERS_PER_STEP = 256
_ITEMS_PER_STEP = 32
_STEPS_BETWEEN_CANCELLATION_CHECKS = 1024
# These run Python code for each item of their input, as a loop does.
_LOOPING_FILTERS = frozenset(
    {"select", "reject", "selectattr", "rejectattr", "map", "join", "unique", "groupby"}
    | {"sort", "dictsort", "min", "max", "sum"}
)
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Meter:
    """Charges one rendering to its request's allowance.

    `length_of` gives the length that a text will have in the prompt.
    """

    def __init__(
        self, max_characters: int, extra_characters: int, length_of: Callable[[str], int]
    ) -> None:
        self._allowance = current_allowance()
        self._limit = min(max_characters, self._allowance.max_prompt_characters)
        self._longest = self._limit + extra_characters
        self._length_of = length_of
        self._next_check = self._allowance.steps_left

    def add_steps(self, steps: int) -> None:
        allowance = self._allowance
        allowance.steps_left -= steps
        if allowance.steps_left >= self._next_check:
            return
        raise_if_cancelled()
        if allowance.steps_left < 0:
            allowance.is_exceeded = True
            raise ChatTemplateError(
                "messages",
                f"take the model's chat template more than {allowance.max_steps} steps to "
                "render. Send fewer messages, tool calls or tools",
            )
        self._next_check = max(0, allowance.steps_left - _STEPS_BETWEEN_CANCELLATION_CHECKS)

    def add_value(self, value: Any) -> None:
        """For a value that the template has made or has searched."""
        if isinstance(value, str):
            if len(value) >= _CHARACTERS_PER_STEP:
                self.add_steps(len(value) // _CHARACTERS_PER_STEP)
            if len(value) > self._longest:
                self.check_length(self._length_of(value))
        elif isinstance(value, list | tuple):
            self.add_steps(len(value) // _ITEMS_PER_STEP)

    def check_length(self, characters: int) -> None:
        if characters > self._longest:
            self._allowance.refuse_long_prompt(self._limit)


class Sandbox(ImmutableSandboxedEnvironment):
    """Has the helpers that transformers gives a template."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self.filters |= {"tojson": _to_json, "meter items": _items, "meter value": _value}
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)

    def metered(self, tree: nodes.Template) -> jinja2.Template:
        """To render it, put a Meter in the variable METER."""
        return self.from_string(_AddMetering().visit(tree).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter: Meter = context.parent[METER]
        meter.add_steps(_STEPS_PER_MACRO_CALL if type(function) is Macro else _STEPS_PER_CALL)
        meter.add_value(getattr(function, "__self__", None))  # a method may search its string
        result = super().call(context, function, *args, **kwargs)
        meter.add_value(result)
        return result

    def getattr(self, obj: Any, attribute: str) -> Any:
        """With shortcuts for the safe lookups that otherwise take half of a rendering's time."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if (kind is Namespace or kind is LoopContext) and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)


class _AddMetering(NodeTransformer):
    """Puts a metering filter on each loop, and on each operation whose time grows with a value."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For(iter=nodes.Expr() as source):
                node.iter = filtered(source, "meter items")
            case nodes.Operand(op="in" | "notin"):
                node.expr = filtered(node.expr, "meter value")
            case nodes.Filter(node=nodes.Expr() as source, name=name) if name in _LOOPING_FILTERS:
                node.node = filtered(source, "meter items", nodes.Const(True))
                return filtered(node, "meter value")
            case nodes.Add() | nodes.Concat() | nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
                return filtered(node, "meter value")
        return node


def filtered(value: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)


@jinja2.pass_context
def _items(context: Context, items: Any, all_at_once: bool = False) -> Any:
    """A loop is charged as it goes, since it may break off. A filter needs its input unchanged."""
    meter: Meter = context.parent[METER]
    if all_at_once:
        meter.add_steps(len(items) if isinstance(items, str | list | tuple | dict) else 0)
        return items
    return _one_step_each(meter, items)


def _one_step_each(meter: Meter, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        meter.add_steps(1)
        yield item


@jinja2.pass_context
def _value(context: Context, value: Any) -> Any:
    context.parent[METER].add_value(value)
    return value


@jinja2.pass_context
def _to_json(context: Context, value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    if encoder.indent is None:
        return encoder.encode(value)
    # Indenting can make deeply nested JSON hundreds of times as long, so it is checked as it grows.
    meter: Meter = context.parent[METER]
    text = io.StringIO()
    for piece in encoder.iterencode(value):
        text.write(piece)
        meter.add_steps(1)
        meter.check_length(text.tell())
    return text.getvalue()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
