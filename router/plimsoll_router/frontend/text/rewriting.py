"""Rewrites a conversation so that its template renders what it would refuse or leave out."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from plimsoll_router.config import TemplateTraits
from plimsoll_router.frontend.text.conversation import Chat, Item, Kind, Message
from plimsoll_router.frontend.text.past_calls import RESULT_ROLES, rounds
from plimsoll_router.frontend.text.replies.writing import to_json, write_calls
from plimsoll_router.frontend.text.variables import within_prompt_limit
from plimsoll_router.reply_format import JSON_CALLS, CallFormat

_JSON_INSTRUCTION = (
    'To call one of these functions, reply only with {"name": its name, "arguments": an object}:'
)
_EXAMPLE_CALL = {
    "id": "a1b2c3d4e",
    "function": {"name": "function_name", "arguments": {"parameter_name": "value"}},
}
_RESULT_HEADING = "The function returned:"
_INSTRUCTION_ROLES = ("system", "developer")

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


def add_tool_prompt(chat: Chat) -> Chat:
    """As in TGI, it follows the last user message."""
    return _with_text(chat, -1, [chat.tool_prompt]) if chat.tool_prompt else chat


def tools_as_text(chat: Chat, form: CallFormat) -> Chat:
    """Lists them after the first user message, where later turns leave the list in place."""
    listed = within_prompt_limit(to_json(tool["function"]) for tool in chat.tools or ())
    if chat.tool_prompt:
        return replace(_with_text(chat, -1, [chat.tool_prompt, *listed]), tools=None)
    instruction = _JSON_INSTRUCTION
    if form != JSON_CALLS:
        example = write_calls([_EXAMPLE_CALL], form).strip()
        instruction = f"To call a function, reply in this form:\n{example}\nThe functions are:"
    return replace(_with_text(chat, 0, [instruction, *listed]), tools=None)


def _with_text(chat: Chat, which_user: int, lines: list[str]) -> Chat:
    messages = list(chat.messages)
    at = ([i for i, message in enumerate(messages) if message.role == "user"] or [0])[which_user]
    messages[at] = messages[at]._replace(parts=["\n".join([f"{messages[at].text}\n", *lines])])
    return replace(chat, messages=messages)


def move_missing(
    chat: Chat, missing: Collection[Item], form: CallFormat, traits: TemplateTraits
) -> Chat:
    """Moves each missing part of a message that has another place to go."""
    placed: list[_Placed] = []
    for number, message in enumerate(chat.messages):
        if Item(Kind.CALLS, number) in missing:
            placed.append((_calls_as_text(message, form), False))
        elif Item(Kind.CONTENT, number) in missing:
            placed += _move_content(message, chat.messages[max(0, number - 1) : number + 2])
        else:
            placed.append((message, False))
    if traits.system_goes_last and (chat.messages[0].role, placed[0][0].role) == ("system", "user"):
        # That is where the template put it in the tool loop's first turn.
        last = max(number for number, (each, _) in enumerate(placed) if each.role == "user")
        placed.insert(max(0, last - 1), placed.pop(0))
    return replace(chat, messages=_joined(placed))


def place_calls(chat: Chat, form: CallFormat, traits: TemplateTraits) -> Chat:
    """Rewrites the messages whose calls the template would not render after their content."""
    messages: list[Message] = []
    for message in chat.messages:
        has_both = bool(message.calls) and any(message.parts)
        # A template that wants null content beside calls has no place for both in one turn.
        if not traits.renders_calls or (has_both and traits.empty_content_is_null):
            messages.append(_calls_as_text(message, form))
        elif has_both and traits.content_follows_results:
            messages += message._replace(calls=()), message._replace(parts=(), extras=None)
        else:
            messages.append(message)
    return replace(chat, messages=messages)


def alternatives(chat: Chat, form: CallFormat, traits: TemplateTraits) -> Iterator[Chat]:
    """The conversation, and then others that say the same, each plainer than the one before."""
    yield chat
    yield (chat := _alternating(chat, has_system="system" in traits.content_formats))
    if not any(message.calls for message in chat.messages):
        return
    # Some templates count only the turns that have no tool use, and want those to alternate.
    yield _rounds_as_text(chat, form, lambda _, following: following == "user")
    yield _rounds_as_text(
        chat, form, lambda calling, following: following == "user" or any(calling.parts)
    )
    plain = (
        _result_as_text(message) if message.role in RESULT_ROLES else _calls_as_text(message, form)
        for message in chat.messages
    )
    yield replace(chat, messages=_joined([(message, True) for message in plain]))


def _alternating(chat: Chat, has_system: bool) -> Chat:
    """Has no empty assistant message, no late system message, and no role twice in a row."""
    placed: list[_Placed] = []
    takes_system = has_system
    for message in chat.messages:
        if message.role not in _INSTRUCTION_ROLES:
            takes_system = False
        elif not takes_system:
            message = message._replace(role="user")
        is_empty = message.role == "assistant" and not (message.calls or any(message.parts))
        if not is_empty or (chat.continue_final_message and message is chat.messages[-1]):
            placed.append((message, message.role not in RESULT_ROLES))
    return replace(chat, messages=_joined(placed)) if placed else chat


def _rounds_as_text(
    chat: Chat, form: CallFormat, is_chosen: Callable[[Message, str], bool]
) -> Chat:
    """`is_chosen` gets a message with calls, and the role that follows their results."""
    placed: list[_Placed] = []
    end = Message("", ()), list[Message]()
    for (message, results), (following, _) in pairwise([*rounds(chat.messages), end]):
        if message.calls and is_chosen(message, following.role):
            placed.append((_calls_as_text(message, form), False))
            placed += ((_result_as_text(result), True) for result in results)
        else:
            placed += ((each, False) for each in (message, *results))
    return replace(chat, messages=_joined(placed))


def _result_as_text(message: Message) -> Message:
    return Message("user", [f"{_RESULT_HEADING}\n{message.text}"], position=message.position)


def _calls_as_text(message: Message, form: CallFormat) -> Message:
    """Appends the tool calls to the content, as the model writes them."""
    if not message.calls:
        return message
    [text] = within_prompt_limit([write_calls(message.calls, form)])
    if content := message.text:
        gap = "\n" if form.after_content is None else form.after_content
        text = content + gap + text
    return message._replace(parts=[text], calls=())


def _move_content(message: Message, neighbourhood: list[Message]) -> Iterator[_Placed]:
    if message.calls:  # the template shows an assistant's content or its calls, but not both
        yield message._replace(calls=(), extras=None), False
        yield message._replace(parts=()), False
    elif message.role in RESULT_ROLES:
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
    for _, group in groupby(placed, key=lambda each: each[0].role):
        run, joins = zip(*group, strict=True)
        if any(joins) and len(run) > 1:
            text = "\n\n".join(filter(None, (each.text for each in run)))
            calls = tuple(call for each in run for call in each.calls)
            extras = {k: v for each in reversed(run) for k, v in (each.extras or {}).items()}
            messages.append(run[0]._replace(parts=[text], calls=calls, extras=extras or None))
        else:
            messages += run
    return messages
