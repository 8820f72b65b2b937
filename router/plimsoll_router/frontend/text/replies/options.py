"""What a request tells the parser and the grammar about the reply that it expects."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from plimsoll_router.frontend.text.replies.arguments import ArgumentTypes
from plimsoll_router.frontend.text.replies.patterns import Choices, Known
from plimsoll_router.frontend.text.replies.syntax import CallSyntax, Syntax

# Text that could still become a call is content once there is this much of it.
MAX_HELD_CHARACTERS = 512
_LONG_KEY = MAX_HELD_CHARACTERS // 2


class Start(Enum):
    """Where the prompt leaves the reply."""

    BEGINNING = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()
    IN_CONTENT = auto()


@dataclass
class ReplyOptions:
    syntax: Syntax
    start: Start = Start.BEGINNING
    # By name, those that may be called.
    tools: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    must_call: bool = False
    # Whether the content has a grammar of its own, such as a JSON schema.
    is_constrained: bool = False
    # Whether that grammar may care about white space at the start, as JSON does not.
    has_exact_padding: bool = False
    content_follows_calls: bool = False
    # Special tokens that the parser has to see, and that are not to be shown.
    hidden_marks: tuple[str, ...] = ()
    # Makes the ids of its calls differ from those of any other request.
    nonce: str = field(default_factory=secrets.token_hex)
    known: Known = field(init=False)

    @property
    def is_plain(self) -> bool:
        """Whether all of the output is content."""
        return not (self.tools or self.syntax.reasoning or self.syntax.contents)

    @property
    def is_free(self) -> bool:
        """Whether the answer may be any text."""
        return not (self.must_call or self.is_constrained)

    @property
    def calls(self) -> list[CallSyntax]:
        return self.syntax.calls_beside_content if self.is_free else self.syntax.calls

    @property
    def tolerates_reasoning_marks(self) -> bool:
        """Whether content may have them. Not if a call counts only where content could begin."""
        return self.is_free and not (self.tools and self.calls[0].is_anchored)

    @property
    def may_open_reasoning(self) -> bool:
        return self.syntax.reasoning is not None and self.start is Start.BEGINNING

    def __post_init__(self) -> None:
        self.known = {"name": Choices(self.tools)}

    @cached_property
    def holds_values(self) -> bool:
        """Whether the parser may keep a whole value, of any length, before it gives it out."""
        tagged, tools = self.syntax.arguments, self.tools.values()
        if tagged is None:
            return bool(tools) and self.syntax.names_come_last
        keys = (key for tool in tools for key in tool.named)
        if tagged.quote not in ('"', "'") or any(len(key) > _LONG_KEY for key in keys):
            return bool(tools)  # a key is held until it ends
        values = (each for tool in tools for each in (*tool.named.values(), tool.others))
        return tagged.is_ambiguous and any(each.needs_whole_value for each in values)
