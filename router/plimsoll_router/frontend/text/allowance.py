"""Limits on what a request's size does not bound: its JSON values and its template's work.

They hold for a whole request, however many strings in it are parsed and however often its
conversation is rendered. They grow with the workspace of the thread that runs the request, so a
request that exceeds them on a thread for small bodies can be run again on a larger one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

from plimsoll_router.errors import ContextLengthError
from plimsoll_router.memory import FULL_WORKSPACE

# However short it is in JSON, each takes 30 to 200 bytes in Python, and is then copied.
MAX_CONTAINERS = 32_768
# Includes keys. Nulls and whole numbers from 0 are not counted, since prompts may be token ids.
MAX_SCALARS = 131_072
# See sandbox.py for what a step is.
MAX_TEMPLATE_STEPS = 4_000_000
# Of rewriting schemas. A step takes about a microsecond, or adds a byte to a schema.
MAX_SCHEMA_STEPS = 1_000_000
# Of the grammar for a request's tools. Reading and merging their schemas counts against it too.
MAX_GRAMMAR_CHARACTERS = 2**21


class Allowance:
    """`workspace` is the size of body that the thread has memory for."""

    def __init__(self, workspace: int = FULL_WORKSPACE) -> None:
        share = min(1, workspace / FULL_WORKSPACE)
        self.max_containers = self.containers_left = int(MAX_CONTAINERS * share)
        self.max_scalars = self.scalars_left = int(MAX_SCALARS * share)
        self.max_steps = self.steps_left = int(MAX_TEMPLATE_STEPS * share)
        self.schema_steps_left = int(MAX_SCHEMA_STEPS * share)
        self.max_prompt_characters = workspace
        self.grammar_characters_left = min(2 * workspace, MAX_GRAMMAR_CHARACTERS)
        # Set by whoever refuses the request for one of these limits.
        self.is_exceeded = False

    def refuse_long_prompt(self, limit: int) -> NoReturn:
        self.is_exceeded = True
        # LiteLLM and LangChain both search for "prompt is too long".
        raise ContextLengthError(
            "messages",
            "cannot be rendered, because the prompt is too long (context_length_exceeded). "
            f"It has more than {limit} characters (--payload-limit)",
        )


_current: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def limited_by(allowance: Allowance) -> Iterator[None]:
    """Wraps all the work on one request's body."""
    token = _current.set(allowance)
    try:
        yield
    finally:
        _current.reset(token)


def current_allowance() -> Allowance:
    """Outside a request, as when a template is probed at the start, each caller gets a new one."""
    return _current.get() or Allowance()
