"""The angles of rotary position embedding."""

import math

import torch
from torch import Tensor

from plimsoll_shard.spec.rope import Rope


class Rotary:
    """Computes each step's angles, since a table for a long context would take tens of MiB."""

    def __init__(self, rope: Rope, head_size: int, device: torch.device) -> None:
        frequencies = 1.0 / rope.theta ** (torch.arange(0, head_size, 2).float() / head_size)
        if rope.kind == "linear":
            frequencies /= rope.scaling["factor"]
        elif rope.kind == "llama3":
            frequencies = _slow_the_long_waves(frequencies, rope.scaling)
        elif rope.kind == "yarn":
            frequencies = _yarn(frequencies, rope)
        self._gain = rope.scaling.get("attention_factor", 1)
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> Tensor:
        """A row for each position: the cosines, then the sines."""
        angles = positions[:, None] * self._frequencies
        rotation = torch.cat((angles.cos(), angles.sin()), dim=1)
        return rotation if self._gain == 1 else rotation.mul_(self._gain)


def _slow_the_long_waves(frequencies: Tensor, scaling: dict[str, float]) -> Tensor:
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    unchanged = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / scaling["factor"], frequencies, unchanged)


def _yarn(frequencies: Tensor, rope: Rope) -> Tensor:
    """The same idea, with a ramp that is straight in a wave's index and not in its turns."""
    scaling, waves = rope.scaling, len(frequencies)
    context = scaling["original_max_position_embeddings"]
    low, high = (
        waves * math.log(context / (2 * math.pi * scaling[turns]), rope.theta)
        for turns in ("beta_fast", "beta_slow")
    )
    if scaling["truncate"]:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * waves - 1)
    slowed = ((torch.arange(waves) - low) / (high - low or 1e-3)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / scaling["factor"], slowed)
