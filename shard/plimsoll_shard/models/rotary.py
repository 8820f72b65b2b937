"""The angles of rotary position embedding."""

import math

import torch
from torch import Tensor

from plimsoll_shard.models.architecture import Rope


class Rotary:
    """Computes each step's angles, since a table for a long context would take tens of MiB."""

    def __init__(self, rope: Rope, head_size: int, device: torch.device) -> None:
        frequencies = 1.0 / rope.theta ** (torch.arange(0, head_size, 2).float() / head_size)
        if rope.kind == "linear":
            frequencies /= rope.scaling["factor"]
        elif rope.kind == "llama3":
            frequencies = _slow_the_long_waves(frequencies, rope.scaling)
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> Tensor:
        """A row for each position: the cosines, then the sines."""
        angles = positions[:, None] * self._frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1)


def _slow_the_long_waves(frequencies: Tensor, scaling: dict[str, float]) -> Tensor:
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    unchanged = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / scaling["factor"], frequencies, unchanged)
