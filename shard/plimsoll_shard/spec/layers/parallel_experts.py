"""Gemma 4's mixture: a dense MLP and routed experts side by side, each with its own norms."""

from dataclasses import dataclass, replace

from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.layers.experts import Experts
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.workspace import Buffer, Element, residual_stream


@dataclass(frozen=True, kw_only=True)
class ParallelExperts(LayerSpec):
    """mlp_post_norm(mlp(x)) + experts_post_norm(experts(experts_norm(residual)))

    The router's input is router_norm(residual).
    """

    mlp: Mlp
    mlp_post_norm: RmsNorm
    experts: Experts
    router_norm: RmsNorm
    experts_norm: RmsNorm
    experts_post_norm: RmsNorm

    @property
    def needs_all_reduce(self) -> bool:
        return False  # each branch is all-reduced before its norm

    @property
    def sublayers(self) -> tuple[LayerSpec, ...]:
        norms = self.mlp_post_norm, self.router_norm, self.experts_norm, self.experts_post_norm
        return self.mlp, self.experts, *norms

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        hidden = self.mlp.hidden_size
        return (
            residual_stream(hidden),
            Buffer("experts_input", hidden, Element.ACTIVATION),
            Buffer("experts_output", hidden, Element.OUTPUT),
        )

    def for_probe(self) -> "ParallelExperts":
        return replace(self, experts=self.experts.for_probe())
