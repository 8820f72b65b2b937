"""A mixture of experts.

Every rank has a slice of every expert, so no routing can load one rank more than another.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from plimsoll_shard.spec.layers.base import CostlyInput, LayerSpec
from plimsoll_shard.spec.layers.mlp import (
    FUSED,
    NUMBERED,
    USUAL,
    Activation,
    Mlp,
    Projections,
    mlp_weights,
)
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.weights import VectorWeight, Weight, replicated
from plimsoll_shard.spec.workspace import Buffer, Element, ElementBytes

# The ways in which checkpoints name the experts' matrices: a prefix, and the names under it.
# Without `{expert}` in the prefix, each name is one tensor that stacks all the experts' matrices.
Namings = tuple[tuple[str, Projections], ...]


def usual_namings(*modules: str, first: Projections = USUAL) -> Namings:
    spellings = dict.fromkeys((first, USUAL, NUMBERED))
    return tuple(
        naming
        for module in modules
        for naming in (
            *((f"{module}.experts.{{expert}}", each) for each in spellings),
            (f"{module}.experts", FUSED),
        )
    )


MLP_NAMINGS = usual_namings("mlp")


@dataclass(frozen=True)
class Routing:
    """Each token takes the experts with the highest scores, which are also their weights."""

    per_token: int
    normalises: bool  # whether the chosen weights are scaled to add up to 1
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # The experts are in equal groups, and a token takes its own from `top_groups` of those. A
    # group's score is the sum of its two highest.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1  # multiplies the weights at the end


@dataclass(frozen=True, kw_only=True)
class Experts(LayerSpec):
    hidden_size: int
    intermediate_size: int  # of each expert
    experts: int
    routing: Routing
    activation: Activation = "silu"
    has_bias: bool = False  # in the router and in every expert
    # The usual names go first, since `plan` looks those up in the quantization settings.
    routers: tuple[str, ...] = ("mlp.gate",)
    namings: Namings = MLP_NAMINGS
    # The names of two vectors with a number for each expert. The first is added to the scores for
    # the choice of experts only. The second multiplies the weights.
    score_bias: str | None = None
    expert_scales: str | None = None
    # An expert that every token takes, and the name of a gate whose sigmoid is its weight.
    shared: Mlp | None = None
    shared_gate: str | None = None
    # If not 0, the routed experts work on vectors of this size. The names are of the projections
    # to that size and back.
    latent_size: int = 0
    latent_names: tuple[str, str] = ("", "")

    @property
    def max_shards(self) -> int:
        return self.intermediate_size

    @property
    def costly_input(self) -> CostlyInput:
        return CostlyInput.REPEATED_TOKEN

    @property
    def sublayers(self) -> tuple[LayerSpec, ...]:
        return (self.shared,) if self.shared else ()

    @property
    def has_float32_router(self) -> bool:
        """As these models' makers run it. In 16 bits, a few tokens in 100 take other experts."""
        return self.routing.scoring == "sigmoid"

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        hidden, size, experts = self.hidden_size, self.intermediate_size, self.experts
        namings = [projections.sources(f"{prefix}.", size) for prefix, projections in self.namings]
        width = self.latent_size or hidden
        weights = dict[str, Weight](mlp_weights(namings, rank, width, size, self.has_bias, experts))
        router = replicated(
            *self.routers,
            outputs=experts,
            inputs=hidden,
            has_bias=self.has_bias,
            is_quantizable=False,
        )
        weights["router"] = replace(router, is_float32=self.has_float32_router)
        for key, name in ("score_bias", self.score_bias), ("expert_scales", self.expert_scales):
            if name:
                weights[key] = VectorWeight(name, experts)
        if self.shared_gate:
            weights["shared_gate"] = replicated(
                self.shared_gate, outputs=1, inputs=hidden, is_quantizable=False
            )
        if self.latent_size:
            weights["to_latent"] = replicated(self.latent_names[0], outputs=width, inputs=hidden)
            weights["from_latent"] = replicated(self.latent_names[1], outputs=hidden, inputs=width)
        return weights

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        logits = Element.FLOAT32 if self.has_float32_router else Element.OUTPUT
        buffers = [
            Buffer("router_logits", self.experts, logits),
            Buffer("expert_ids", self.routing.per_token, Element.INT32),
            Buffer("expert_weights", self.routing.per_token, Element.FLOAT32),
        ]
        if self.has_float32_router:
            buffers.append(Buffer("router_input", self.hidden_size, Element.FLOAT32))
        if self.shared:
            buffers.append(Buffer("shared_output", self.hidden_size, Element.OUTPUT))
        if self.shared_gate:
            buffers.append(Buffer("shared_gate", 1, Element.OUTPUT))
        if self.latent_size:
            buffers.append(Buffer("latent_input", self.latent_size, Element.ACTIVATION))
            buffers.append(Buffer("latent_output", self.latent_size, Element.OUTPUT))
        return tuple(buffers)

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        """Each choice of each token has a place of its own, however the tokens are routed."""
        inner, width = len(rank.share(self.intermediate_size)), self.latent_size or self.hidden_size
        choices, inputs = step_tokens * self.routing.per_token, width + inner
        if sizes.on_gpu:
            # The two GEMMs write to the same buffer, and the second reads another.
            first = 2 * inner if self.namings[0][1].up else inner
            choice = max(first, width) * sizes.output + inner * sizes.activation
            row_lists = 4 * self.experts * step_tokens
            copies = sizes.permuted_input(choices, inputs) + sizes.fp8_input(choices, inputs)
            routed = choices * choice + row_lists + copies
        else:
            routed = sizes.cpu_experts_scratch(choices, width, inner)
        return max(routed, sizes.linear_scratch(step_tokens, (self.hidden_size, self.latent_size)))

    def for_probe(self) -> "Experts":
        """As few experts as the routing can choose from."""
        routing = self.routing
        in_group = -(-routing.per_token // routing.top_groups)
        return replace(self, experts=routing.groups * max(in_group, min(routing.groups, 2)))
