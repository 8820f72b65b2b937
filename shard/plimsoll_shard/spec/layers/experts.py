"""A mixture of experts.

Every rank has a slice of every expert, so no routing can load one rank more than another.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from plimsoll_shard.spec.layers.base import CostlyInput, LayerSpec
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.weights import Source, Weight, column_parallel, row_parallel
from plimsoll_shard.spec.workspace import Buffer, Element, ElementBytes

# Under this name, the experts' matrices are usually called w1, w2 and w3.
MIXTRAL_NAME = "block_sparse_moe"


@dataclass(frozen=True)
class SoftmaxRouting:
    """A softmax over all experts, of which each token takes the likeliest."""

    per_token: int
    normalises: bool  # whether the chosen weights are scaled to add up to 1


@dataclass(frozen=True, kw_only=True)
class Experts(LayerSpec):
    hidden_size: int
    intermediate_size: int  # of each expert
    experts: int
    routing: SoftmaxRouting
    activation: Activation = "silu"
    # The usual one first. transformers 5 can also save a Mixtral with the other models' names.
    names: tuple[str, ...] = ("mlp", MIXTRAL_NAME)

    @property
    def max_shards(self) -> int:
        return self.intermediate_size

    @property
    def costly_input(self) -> CostlyInput:
        return CostlyInput.REPEATED_TOKEN

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        hidden, size, experts = self.hidden_size, self.intermediate_size, self.experts
        own = rank.share(size)
        router = column_parallel(
            *(f"{name}.gate" for name in self.names),
            outputs=experts,
            inputs=hidden,
            own=range(experts),
            is_quantizable=False,
        )
        gate, up = (
            column_parallel(*sources, outputs=size, inputs=hidden, own=own, experts=experts)
            for sources in (
                self._sources("gate_proj", "w1", Source("gate_up_proj", 0, 2 * size)),
                self._sources("up_proj", "w3", Source("gate_up_proj", size, 2 * size)),
            )
        )
        sources = self._sources("down_proj", "w2", Source("down_proj"))
        down = row_parallel(*sources, outputs=hidden, inputs=size, own=own, experts=experts)
        return {"router": router, "gate_proj": gate, "up_proj": up, "down_proj": down}

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        return (
            Buffer("router_logits", self.experts, Element.OUTPUT),
            Buffer("expert_ids", self.routing.per_token, Element.INT32),
            Buffer("expert_weights", self.routing.per_token, Element.FLOAT32),
        )

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        """Each choice of each token has a place of its own, however the tokens are routed."""
        inner = len(rank.share(self.intermediate_size))
        choices = step_tokens * self.routing.per_token
        inputs = self.hidden_size + inner
        if sizes.on_gpu:
            # The two GEMMs write to the same buffer, and the second reads another.
            choice = max(2 * inner, self.hidden_size) * sizes.output + inner * sizes.activation
            row_lists = 4 * self.experts * step_tokens
            return choices * choice + row_lists + sizes.permuted_input(choices, inputs)
        choice = inputs * sizes.activation + self.hidden_size * sizes.output
        # The second GEMM's permuted input reuses the memory of the first one's input.
        return choices * choice + sizes.permuted_input(choices, max(0, inner - self.hidden_size))

    def for_probe(self) -> "Experts":
        return replace(self, experts=self.routing.per_token)

    def _sources(self, usual: str, numbered: str, stacked: Source) -> list[Source]:
        sources = []
        for name in self.names:
            spellings = (numbered, usual) if name == MIXTRAL_NAME else (usual, numbered)
            sources += [Source(f"{name}.experts.{{expert}}.{each}") for each in spellings]
            sources.append(stacked._replace(name=f"{name}.experts.{stacked.name}"))
        return sources
