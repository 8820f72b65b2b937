"""Pairs past tool calls with their results, and gives both the ids that the template wants."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from plimsoll_router.config import TemplateTraits
from plimsoll_router.frontend.text.call_ids import written_id
from plimsoll_router.frontend.text.conversation import Chat, Message

RESULT_ROLES = ("tool", "function", "ipython", "observation")


def rounds(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    at = 0
    while at < len(messages):
        message, end = messages[at], at + 1
        while message.calls and end < len(messages) and messages[end].role in RESULT_ROLES:
            end += 1
        yield message, list(messages[at + 1 : end])
        at = end


def fit_calls(chat: Chat, traits: TemplateTraits) -> Chat:
    """A round's ids depend only on what is before it, so they stay as the conversation grows."""
    ids, messages = _Ids(traits), list[Message]()
    for message, results in rounds(chat.messages):
        if not message.calls:
            messages.append(ids.of_late_result(message))
            continue
        answers, others = _paired(message.calls, results)
        calls = [ids.of_call(call) for call in message.calls]
        # Most templates show no ids, so only the order tells which call a result is for.
        answers = [
            result and _as_answer(result, call) for result, call in zip(answers, calls, strict=True)
        ]
        if traits.one_call_per_message:
            for call, answer in zip(calls, answers, strict=True):
                messages += filter(None, [message._replace(calls=(call,)), answer])
                message = message._replace(parts=(), extras=None)
        else:
            messages += filter(None, [message._replace(calls=tuple(calls)), *answers])
        messages += map(ids.of_late_result, others)
    return replace(chat, messages=messages)


def _paired(
    calls: Sequence[dict[str, Any]], results: list[Message]
) -> tuple[list[Message | None], list[Message]]:
    """Each call's result, and the other results. Those without an id answer calls in order."""
    waiting = defaultdict[str, deque[int]](deque)
    for index, call in enumerate(calls):
        waiting[str(call.get("id", ""))].append(index)
    answers: list[Message | None] = [None] * len(calls)
    unmatched = []
    for result in results:
        if indexes := waiting.get(_id_of(result)):
            answers[indexes.popleft()] = result
        else:
            unmatched.append(result)
    others, unanswered = [], (index for index, answer in enumerate(answers) if answer is None)
    for result in unmatched:
        if _id_of(result) or (free := next(unanswered, None)) is None:
            others.append(result)
        else:
            answers[free] = result
    return answers, others


def _id_of(result: Message) -> str:
    return str((result.extras or {}).get("tool_call_id", ""))


def _as_answer(result: Message, call: dict[str, Any]) -> Message:
    """Some templates read the tool's name from its result, where OpenAI's API has none."""
    extras = {"name": call["function"]["name"], **(result.extras or {}), "tool_call_id": call["id"]}
    return result._replace(extras=extras)


class _Ids:
    def __init__(self, traits: TemplateTraits) -> None:
        self._traits = traits
        self._count = 0
        self._taken: set[str] = set()
        # By the client's id. Clients may use one again in a later round.
        self._latest_calls: dict[str, dict[str, Any]] = {}

    def of_call(self, call: dict[str, Any]) -> dict[str, Any]:
        sent = str(call.get("id", ""))
        fitted = self._fitted(sent, call["function"]["name"])
        self._count += 1
        self._taken.add(fitted)
        if fitted != call.get("id"):
            call = call | {"id": fitted}
        self._latest_calls[sent] = call
        return call

    def of_late_result(self, message: Message) -> Message:
        """For a result that is not right after its call. Other messages are left as they are."""
        # Each call is used once, or one long name could be copied into thousands of results.
        if message.role in RESULT_ROLES and (call := self._latest_calls.pop(_id_of(message), None)):
            return _as_answer(message, call)
        return message

    def _fitted(self, sent: str, name: str) -> str:
        length, written = self._traits.id_length, written_id(sent)
        if written and length in (None, len(written)):
            return written  # even if the model repeats itself, so that its output stays cached
        if self._traits.ids_hold_names:
            return f"functions.{name}:{self._count}"
        if length is None:
            return sent or f"call_{self._count}"
        if len(sent) == length and sent.isalnum() and sent not in self._taken:
            return sent
        # Very short ids can run out, so the search has an end.
        for attempt in range(8):
            seed = f"{self._count} {attempt}".encode()
            if (made := hashlib.shake_128(seed).hexdigest(length)[:length]) not in self._taken:
                break
        return made
