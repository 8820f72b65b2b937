"""What passes between the router and its grammar process."""

from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True)
class WorkerConfig:
    tokenizer_file: Path
    vocab_size: int
    end_tokens: list[int]
    memory: int


class Question(NamedTuple):
    """Which tokens may follow these? It says all there is to know, so the worker may forget."""

    grammar_id: int
    # Its call's number and its own. None asks for the grammar's first mask.
    sequence: tuple[int, int] | None
    tokens: "array[int]"
    # (syntax, source). Sent only when the worker has answered None, which means it lacks it.
    grammar: tuple[str, str] | None = None
    # Asks instead whether the tokens, followed by this text, are a complete match.
    ending: str | None = None


class Refusal(NamedTuple):
    reason: str


# The answers to a question with an `ending`.
COMPLETE, INCOMPLETE = b"complete", b"incomplete"

# A mask has one bit for each token, the lowest bit first.
Answer = bytes | Refusal | None
