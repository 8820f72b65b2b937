"""Rewrites a conversation so that its template renders the parts that it would leave out."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from plimsoll_router.frontend.text.allowance import current_allowance
from plimsoll_router.frontend.text.conversation import Chat, Item, Kind, Message
from plimsoll_router.frontend.text.tool_format import CLOSING_TAG, OPENING_TAG, to_json

_TOOL_INSTRUCTION = (
    'To call one of these functions, reply only with {"name": its name, "arguments": an object}:'
)
_RESULT_HEADING = "The function returned:"
_INSTRUCTION_ROLES = ("system", "developer")
_RESULT_ROLES = ("tool", "function", "ipython", "observation")

# A message, and whether to join it with the messages of its role on either side.
_Placed = tuple[Message, bool]


def developer_as_system(chat: Chat) -> Chat:
    if not any(message.role == "developer" for message in chat.messages):
        return chat
    placed = [
        (message._replace(role="system"), True) if message.role == "developer" else (message, False)
        for message in chat.messages
    ]
    return replace(chat, messages=_joined(placed))


def add_tool_text(chat: Chat, lists_tools: bool) -> Chat:
    """Appends the tool prompt to the last user message, and with `lists_tools` the tools too."""
    listed = _functions_as_json(chat.tools or ()) if lists_tools else []
    lines = [chat.tool_prompt or _TOOL_INSTRUCTION, *listed]
    messages = list(chat.messages)
    at = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    messages[at] = messages[at]._replace(parts=["\n".join([f"{messages[at].text}\n", *lines])])
    return replace(chat, messages=messages, tools=None if lists_tools else chat.tools)


def rewrite(chat: Chat, missing: Collection[Item], tags_calls: bool) -> Chat:
    """Moves each missing item that has another place to go."""
    placed: list[_Placed] = []
    for number, message in enumerate(chat.messages):
        if Item(Kind.CALLS, number) in missing:
            placed.append((_calls_as_text(message, tags_calls), False))
        elif Item(Kind.CONTENT, number) in missing:
            placed += _move_content(message, chat.messages[max(0, number - 1) : number + 2])
        else:
            placed.append((message, False))
    chat = replace(chat, messages=_joined(placed))
    if any(item.kind is Kind.TOOL for item in missing):
        return add_tool_text(chat, lists_tools=True)
    return chat


def tool_use_as_text(chat: Chat, tags_calls: bool) -> Chat:
    """The last resort: tool calls and results become plain assistant and user messages."""
    placed = [
        (_result_as_text(message), True)
        if message.role in _RESULT_ROLES
        else (_calls_as_text(message, tags_calls), bool(message.calls))
        for message in chat.messages
    ]
    return replace(chat, messages=_joined(placed))


def _result_as_text(message: Message) -> Message:
    return Message("user", [f"{_RESULT_HEADING}\n{message.text}"], position=message.position)


def _calls_as_text(message: Message, tags_calls: bool) -> Message:
    """Appends the tool calls to the content, in the format that the model is asked to use."""
    if not message.calls:
        return message
    calls = _functions_as_json(message.calls)
    if tags_calls:
        calls = [f"{OPENING_TAG}\n{call}\n{CLOSING_TAG}" for call in calls]
    return message._replace(parts=["\n".join(filter(None, [message.text, *calls]))], calls=())


def _functions_as_json(tools_or_calls: Iterable[dict[str, Any]]) -> list[str]:
    """Checked before it is copied, since numbers can be four times as long as they were sent."""
    texts, allowance = [to_json(each["function"]) for each in tools_or_calls], current_allowance()
    if sum(map(len, texts)) > allowance.max_prompt_characters:
        allowance.refuse_long_prompt(allowance.max_prompt_characters)
    return texts


def _move_content(message: Message, neighbourhood: list[Message]) -> Iterator[_Placed]:
    if message.calls:  # the template shows an assistant's content or its calls, but not both
        yield message._replace(calls=(), extras=None), False
        yield message._replace(parts=()), False
    elif message.role in _RESULT_ROLES:
        yield _result_as_text(message), True
    elif message.role in _INSTRUCTION_ROLES:
        # Many templates show one system message, and no second.
        is_alone = sum(other.role in _INSTRUCTION_ROLES for other in neighbourhood) == 1
        yield message._replace(role="user" if is_alone else "system"), True
    else:
        yield message, False


def _joined(placed: list[_Placed]) -> list[Message]:
    """Merges a moved message with its neighbours, since many templates need roles to alternate."""
    messages: list[Message] = []
    for _, group in groupby(placed, key=lambda each: (each[0].role, bool(each[0].calls))):
        run, joins = zip(*group, strict=True)
        if any(joins) and len(run) > 1:
            messages.append(run[0]._replace(parts=["\n\n".join(each.text for each in run)]))
        else:
            messages += run
    return messages
