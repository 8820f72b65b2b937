"""What every layer says about itself. Nothing else keeps a list of layers or of their costs."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto

from plimsoll_shard.spec.cache import Cache
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.weights import Weight
from plimsoll_shard.spec.workspace import Buffer, ElementBytes


class CostlyInput(Flag):
    """What, besides its number of tokens, makes a step cost more. Warmup runs such steps."""

    NONE = 0
    LONG_CONTEXT = auto()
    # Every token is the same, so a mixture sends them all to the same experts.
    REPEATED_TOKEN = auto()


@dataclass(frozen=True)
class LayerSpec:
    """Tensor names are relative to the decoder layer, so layers that are alike compare equal."""

    @property
    def max_shards(self) -> int:
        return sys.maxsize

    @property
    def costly_input(self) -> CostlyInput:
        return CostlyInput.NONE

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        """By the names under which the layer asks for them."""
        return {}

    def cache(self, rank: Rank, item_bytes: int) -> Cache | None:
        return None

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        return ()

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        """What its kernels need only while they run. All layers share the largest."""
        return 0

    def for_probe(self) -> "LayerSpec":
        """A layer that runs the same kernels, with fewer weights if it can do without some."""
        return self
