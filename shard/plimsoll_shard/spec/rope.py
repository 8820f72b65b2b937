"""The settings of rotary position embedding."""

from dataclasses import dataclass
from typing import Literal

from plimsoll_shard.spec.workspace import Buffer, Element


@dataclass(frozen=True)
class Rope:
    size: int  # how many of a head's first channels are rotated
    theta: float
    kind: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1
    # For llama3 and yarn. Frequencies that make more than `fast_turns` rotations in the original
    # context are unchanged, and those that make fewer than `slow_turns` are divided by `factor`.
    # These are YaRN's beta_fast and beta_slow, and Llama 3's high_freq_factor and low_freq_factor.
    original_positions: int = 0
    slow_turns: float = 0
    fast_turns: float = 0
    # For yarn.
    truncates: bool = True
    gain: float = 1  # multiplies cos and sin: YaRN's mscale, or transformers' attention_factor
    latent_gain: float = 1  # latent attention multiplies its scores by the square of this
    # For longrope: what each frequency is divided by.
    divisors: tuple[float, ...] = ()
    # For proportional: the share of the frequencies, from the highest down, that are not zero.
    proportion: float = 1

    @property
    def buffer(self) -> Buffer:
        """For each token, the cosines and then the sines."""
        return Buffer(f"angles of {self}", self.size, Element.FLOAT32)
