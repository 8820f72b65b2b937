"""How a model writes its reasoning, its content and its tool calls.

Each is a pattern: the text that the chat template renders, with slots such as `$name` for what
varies. The parser and the grammar are both made from these, so they agree. White space in a pattern
is optional, since models vary it.
"""

import re
from dataclasses import dataclass

SLOT = re.compile(r"\$(reasoning|content|name|id|index|arguments|key|value)")


@dataclass(frozen=True)
class ArgumentFormat:
    """For arguments that are not one JSON object."""

    # One argument, with `$key` and `$value`. The value is written as in JSON.
    value: str
    # The same for a string, which is written as it is, with no escapes. None if it is JSON too.
    string: str | None = None
    separator: str = ""
    # What encloses the strings inside a value: JSON's ", Python's ', or a mark of the model's own.
    # With such a mark, strings have no escapes and keys have no quotes.
    quote: str = '"'


@dataclass(frozen=True)
class CallFormat:
    # The ways to write one call, the template's own first. Each has `$name` and `$arguments`, and
    # may have `$id` and `$index`.
    call: tuple[str, ...]
    # Before the first call, between two calls, and after the last. No separator means one call.
    opening: str = ""
    separator: str | None = None
    closing: str = ""
    # None if the arguments are a JSON object.
    arguments: ArgumentFormat | None = None
    # Whether JSON is spread over lines.
    is_indented: bool = False
    # The white space between content and the calls after it. None if the template never has that.
    after_content: str | None = None
    # Whether content may come after the calls.
    content_follows: bool = False
    # A token with which the model may hand over to the tools, if that is not an end token.
    end_of_turn: str = ""

    @property
    def summary(self) -> str:
        """One call with one argument."""
        tagged = self.arguments
        arguments = "$arguments" if tagged is None else tagged.string or tagged.value
        return self.opening + self.call[0].replace("$arguments", arguments) + self.closing


# For a model whose template says nothing about calls. The prompt asks it to write this.
JSON_CALLS = CallFormat(('{"name": "$name", "arguments": $arguments}',))


@dataclass(frozen=True)
class ReplyFormat:
    # With `$reasoning`. None if the model is not known to reason.
    reasoning: str | None = None
    # The ways to write content, the usual one first. Each has `$content`.
    content: tuple[str, ...] = ("$content",)
    calls: CallFormat = JSON_CALLS
