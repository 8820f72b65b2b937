"""What the launcher tells the router about a model's text. Importing this loads no library."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class TextConfig:
    """A model's text handling, as transformers resolved it."""

    tokenizer_file: Path
    chat_templates: dict[str, str] = field(default_factory=dict)
    special_tokens: dict[str, str] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    # From generation_config.json: temperature, top_k, top_p, min_p and repetition_penalty.
    sampling_defaults: dict[str, float] = field(default_factory=dict)
