"""The size of the check. A rehearsal runs the same logic at a tiny one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scale:
    """The defaults are Llama-3-8B's shape, and a server's own limits."""

    layers: int = 32
    hidden_size: int = 4096
    intermediate_size: int = 14336
    query_heads: int = 32
    kv_heads: int = 8
    vocab_size: int = 128256
    context: int = 8192
    step_tokens: int = 2048
    long_context: int = 131072
    expert_layers: int = 48
    # By their keys in config.json, what replaces the other models' published sizes.
    config_sizes: Mapping[str, Any] = field(default_factory=dict)
    # For the comparisons of logprobs. In many random layers, rounding would hide a mistake.
    compared_layers: int = 2
    # One stream, a batch that its graph has to pad, and a wider one.
    compared_batches: tuple[int, ...] = (1, 3, 11)
    speed_rounds: int = 3
    streams: int = 256
    # Of the copy and the square matmul that find the card's limits.
    copied_bytes: int = 2**30
    matmul_size: int = 8192
    worst_case_seconds: float = 180
    # Killing a part that has hung can take 22 s more, and the two together stay under 8 minutes.
    part_seconds: float = 450

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.query_heads

    @property
    def layer_parameters(self) -> int:
        heads = 2 * (self.query_heads + self.kv_heads) * self.head_size
        return self.hidden_size * (heads + 3 * self.intermediate_size)

    @property
    def vocabulary_parameters(self) -> int:
        return self.vocab_size * self.hidden_size
