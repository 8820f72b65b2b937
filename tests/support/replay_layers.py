"""Layers that show what a shard replays. Forked ranks import them from here."""

from dataclasses import dataclass
from traceback import walk_stack

from plimsoll_shard.layers.attention import AttentionLayer
from plimsoll_shard.layers.mlp import MlpLayer
from plimsoll_shard.models.skipping import ShortStep
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp


@dataclass(frozen=True, kw_only=True)
class TripledMlp(Mlp):
    """Has a torch call between its two kernels."""


class TripledMlpLayer(MlpLayer, spec=TripledMlp):
    def __call__(self, x, batch, cache, out):
        self.gate_up_proj(x, self.gated.tensor)
        self.gated.tensor.mul_(3)
        self.down_proj(self.gated.tensor, out)


@dataclass(frozen=True, kw_only=True)
class ReplayedAttention(Attention):
    """Fails if Python keeps calling it."""


class ReplayedAttentionLayer(AttentionLayer, spec=ReplayedAttention):
    def __init__(self, spec, resources):
        super().__init__(spec, resources)
        self._caches = []

    def __call__(self, x, batch, cache, out):
        # Warmup's largest steps run one layer of each kind, from Python.
        callers = (frame.f_code for frame, _ in walk_stack(None))
        if ShortStep.run_blocks.__code__ not in callers:
            self._caches.append(cache)
        # Once to record it, or twice in the kernel probe, which does not replay.
        assert sum(seen is cache for seen in self._caches) <= 2, "attention is not replayed"
        super().__call__(x, batch, cache, out)
