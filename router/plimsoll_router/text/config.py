"""What the launcher tells the router about a model's text. Importing this loads no library."""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

MAX_STOP_CHARACTERS = 256


class ContentFormat(Enum):
    """How a chat template wants a message's content."""

    STRING = auto()
    PARTS = auto()  # [{"type": "text", "text": ...}, ...]
    ONE_PART = auto()  # the same, but it reads only the first


@dataclass(frozen=True)
class TemplateTraits:
    """What probing found out about the chat template."""

    # The tokens that only the template may write: special tokens, and added tokens that mark turns.
    control_tokens: frozenset[str] = frozenset()
    # Those of them that it builds from pieces, as in '<|' + role + '|>'.
    assembled_tokens: frozenset[str] = frozenset()
    # By role. A role that is not listed has the user's format.
    content_formats: dict[str, ContentFormat] = field(default_factory=dict)


@dataclass(frozen=True)
class TextConfig:
    tokenizer_file: Path
    chat_templates: dict[str, str] = field(default_factory=dict)
    template_traits: TemplateTraits = field(default_factory=TemplateTraits)
    # By the name that templates use, such as bos_token.
    special_tokens: dict[str, str] = field(default_factory=dict)
    # Truncation keeps it where a prompt begins with it.
    bos_id: int | None = None
    end_tokens: frozenset[int] = frozenset()
    # Never sampled: ids that have no text, and those that generation_config.json suppresses.
    banned_tokens: frozenset[int] = frozenset()
    # From generation_config.json, by the names of the OpenAI routes' fields.
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
