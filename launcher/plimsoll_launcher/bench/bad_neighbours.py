"""Noisy neighbours: valid traffic that is known to delay a server's other clients."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from plimsoll_launcher.bench.fillers import bounded_integers
from plimsoll_launcher.bench.workloads import random_prompt

CHAT, COMPLETIONS = "v1/chat/completions", "v1/completions"
# Every way to split the text into words is a parse, so each mask is slower than the one before.
_AMBIGUOUS_GRAMMAR = "start: w+\nw: c+\nc: /[a-z ]/"


@dataclass(frozen=True)
class ModelLimits:
    context: int
    vocab_size: int

    def prompt(self, length: int) -> list[int]:
        return random_prompt(length, self.vocab_size)

    @property
    def long_output(self) -> dict[str, Any]:
        return {"max_tokens": self.context // 2, "ignore_eos": True}


@dataclass(frozen=True)
class Neighbour:
    """Each client sends its next request when its last has ended."""

    name: str
    clients: int
    path: str
    make_body: Callable[[ModelLimits], dict[str, Any]]
    reads: bool = True


def user_says(text: str) -> list[dict[str, Any]]:
    """The random prefix prevents a hit in the prefix cache."""
    return [{"role": "user", "content": f"{secrets.token_hex(2)}. {text}"}]


def _many_prompts(limits: ModelLimits) -> dict[str, Any]:
    return {"prompt": [limits.prompt(2) for _ in range(400)], **limits.long_output}


def _long_prompt(limits: ModelLimits) -> dict[str, Any]:
    return {"prompt": limits.prompt(limits.context - 8), "max_tokens": 1}


def _slow_grammar(limits: ModelLimits) -> dict[str, Any]:
    return {
        "prompt": [limits.prompt(2) for _ in range(8)],
        "n": 16,
        "temperature": 1,
        "max_tokens": limits.context // 2,
        "structured_outputs": {"grammar": _AMBIGUOUS_GRAMMAR},
    }


def _own_tools(_: ModelLimits) -> dict[str, Any]:
    def tool(name: str) -> dict[str, Any]:
        function = {"name": name, "parameters": bounded_integers(4, name)}
        return {"type": "function", "function": function}

    return {
        "messages": user_says("Call a tool."),
        "tools": [tool(f"tool_{secrets.token_hex(4)}") for _ in range(128)],
        "tool_choice": "required",
        "max_tokens": 32,
        # The tools may be written into the prompt, which then would not fit a short context.
        "truncate_prompt_tokens": 32,
    }


def _slow_schema(_: ModelLimits) -> dict[str, Any]:
    schema = {"name": "numbers", "schema": bounded_integers(800, secrets.token_hex(4))}
    return {
        "messages": user_says("Give some numbers."),
        "response_format": {"type": "json_schema", "json_schema": schema},
        "max_tokens": 8,
    }


def _large_text(_: ModelLimits) -> dict[str, Any]:
    return {"prompt": "1" * 1_900_000}


def _many_tool_calls(_: ModelLimits) -> dict[str, Any]:
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assistant = {"role": "assistant", "content": "word " * 100_000, "tool_calls": 16_000 * [call]}
    return {
        "messages": [*user_says("Begin."), assistant, *user_says("Go on.")],
        "max_tokens": 1,
        "truncate_prompt_tokens": 32,
    }


def _unread_stream(limits: ModelLimits) -> dict[str, Any]:
    return {"prompt": limits.prompt(2), "stream": True, "logprobs": 5, **limits.long_output}


def _no_max_tokens(_: ModelLimits) -> dict[str, Any]:
    return {"messages": user_says("Tell me a long story."), "stream": True}


NEIGHBOURS = {
    neighbour.name: neighbour
    for neighbour in (
        Neighbour("many-prompts", 1, COMPLETIONS, _many_prompts),
        Neighbour("long-prompt", 1, COMPLETIONS, _long_prompt),
        Neighbour("no-max-tokens", 16, CHAT, _no_max_tokens),
        Neighbour("not-reading", 32, COMPLETIONS, _unread_stream, reads=False),
        Neighbour("large-tokenize", 6, "tokenize", _large_text),
        Neighbour("past-calls", 1, CHAT, _many_tool_calls),
        Neighbour("slow-grammar", 1, COMPLETIONS, _slow_grammar),
        Neighbour("own-tools", 16, CHAT, _own_tools),
        Neighbour("slow-schemas", 50, CHAT, _slow_schema),
    )
}
