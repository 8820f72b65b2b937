"""The messages between the launcher and the short-lived process that fetches a model."""

from dataclasses import dataclass
from pathlib import Path

from plimsoll_launcher.hub import Source
from plimsoll_router.config import TextConfig


@dataclass(frozen=True)
class FetchConfig:
    source: Source
    needs_weights: bool
    trusts_remote_code: bool
    tokenizer_config: Path | None
    private_folder: Path
    shows_progress: bool


@dataclass(frozen=True)
class Described:
    """`config.json` is there. The weights may not be."""

    folder: Path
    sha: str | None


@dataclass(frozen=True)
class Fetched:
    text: TextConfig
