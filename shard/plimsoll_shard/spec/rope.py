"""The settings of rotary position embedding."""

from dataclasses import dataclass
from typing import Literal

from plimsoll_shard.spec.workspace import Buffer, Element


@dataclass(frozen=True)
class Rope:
    size: int  # of a head
    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1
    # For llama3 and yarn. Waves that turn more than `fast_turns` times in the original context are
    # left as they are, and those that turn less than `slow_turns` times are slowed by the factor.
    original_positions: int = 0
    slow_turns: float = 0
    fast_turns: float = 0
    # For yarn.
    truncates: bool = True
    gain: float = 1

    @property
    def buffer(self) -> Buffer:
        """For each token, the cosines and then the sines."""
        return Buffer(f"angles of {self}", self.size, Element.FLOAT32)
