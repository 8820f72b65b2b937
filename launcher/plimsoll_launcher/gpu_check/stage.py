"""A stage is one check, and a part is a list of stages that share a time limit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_launcher.settings import Settings


@dataclass(frozen=True, eq=False)
class Setup:
    """What every stage is given."""

    scale: Scale
    settings: Settings  # as the servers will read them from their environment
    dtype: str
    gpu_count: int
    scratch: Path  # has the model's config.json, and is deleted when the check ends
    log: Path


# It fails by raising. It may yield lines for the report, which are written at once.
Stage = Callable[[Setup], Iterable[str] | None]
Part = Mapping[str, Stage]


class SkippedError(Exception):
    """The stage cannot check anything here. The message says why."""


class Verdict(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str = ""


@dataclass(frozen=True)
class Job:
    """What a worker process is asked to run."""

    setup: Setup
    stages: list[Stage]
