"""Writes tool calls as the model would, for a template that does not render them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from plimsoll_router.reply_format import SLOT, ArgumentFormat, CallFormat


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_calls(calls: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    """Each call is {"id": ..., "function": {"name": ..., "arguments": an object}}."""
    written = [
        fill(
            form.call[0],
            name=call["function"]["name"],
            arguments=_write_arguments(call["function"]["arguments"], form.arguments),
            id=str(call.get("id", index)),
            index=str(index),
        )
        for index, call in enumerate(calls)
    ]
    separator = "\n" if form.separator is None else form.separator
    return form.opening + separator.join(written) + form.closing


def fill(pattern: str, **slots: str) -> str:
    return SLOT.sub(lambda slot: slots[slot[1]], pattern)


def _write_arguments(arguments: Mapping[str, Any], form: ArgumentFormat | None) -> str:
    if form is None:
        return to_json(arguments)
    return form.separator.join(
        fill(form.string, key=key, value=value)
        if form.string and isinstance(value, str)
        else fill(form.value, key=key, value=_write_value(value, form.quote))
        for key, value in arguments.items()
    )


def _write_value(value: Any, quote: str) -> str:
    if quote in "\"'":
        return to_json(value)
    match value:
        case str():
            return f"{quote}{value}{quote}"
        case list():
            return f"[{','.join(_write_value(item, quote) for item in value)}]"
        case dict():
            members = (f"{key}:{_write_value(item, quote)}" for key, item in value.items())
            return f"{{{','.join(members)}}}"
    return to_json(value)
