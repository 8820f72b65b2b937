"""A model of no family here: transformers runs it, with Plimsoll's attention and matmuls.

Its tensors keep their whole shapes on every rank, so the model's code runs unchanged. Where a rank
computes only its own heads or channels of a tensor, the others are zeros.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.cache import Cache, kv_cache
from plimsoll_shard.spec.layers.base import CostlyInput, LayerSpec
from plimsoll_shard.spec.layers.mlp import FUSED, Activation, mlp_weights
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.partition import Rank, scaled, shifted
from plimsoll_shard.spec.quantization import QuantizedFormat
from plimsoll_shard.spec.weights import (
    KvScales,
    LinearWeight,
    Source,
    Weight,
)
from plimsoll_shard.spec.workspace import DTYPE_BYTES, Buffer, Element, ElementBytes

# How many results of one size transformers' layers hold at a time.
_COPIES = 4


class Units(NamedTuple):
    """A run of heads or channels, which the ranks divide among them."""

    number: int
    size: int = 1  # the elements in each
    # If they are heads: the layer's query heads and KV heads. `number` is one of the two.
    heads: tuple[int, int] | None = None

    @property
    def width(self) -> int:
        return self.number * self.size

    def own(self, rank: Rank) -> range:
        """This rank's elements."""
        if self.heads is None:
            return scaled(rank.share(self.number), self.size)
        queries, kv = rank.share_heads(*self.heads)
        return scaled(queries if self.number == self.heads[0] else kv, self.size)


@dataclass(frozen=True, kw_only=True)
class FallbackLayer(LayerSpec):
    """What one of transformers' layers asks of attention, and how wide it is."""

    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    softcap: float = 0
    # False if what follows attention reads only the rank's own heads.
    gathers_heads: bool = True

    @property
    def max_shards(self) -> int:
        return self.query_heads

    @property
    def costly_input(self) -> CostlyInput:
        return CostlyInput.LONG_CONTEXT | CostlyInput.REPEATED_TOKEN  # it may have experts

    @property
    def queries(self) -> Units:
        return Units(self.query_heads, self.head_size, (self.query_heads, self.kv_heads))

    @property
    def keys(self) -> Units:
        return self.queries._replace(number=self.kv_heads)

    def own_heads(self, rank: Rank) -> tuple[range, range]:
        return rank.share_heads(self.query_heads, self.kv_heads)

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        return {"kv_scales": KvScales(self.kv_heads, self.own_heads(rank)[1])}

    def cache(self, rank: Rank, item_bytes: int) -> Cache:
        return kv_cache(len(self.own_heads(rank)[1]), self.head_size, item_bytes, self.window)

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        queries, kv = len(self.queries.own(rank)), len(self.keys.own(rank))
        return (
            Buffer("qkv", queries + 2 * kv, Element.OUTPUT),
            Buffer("attended", queries, Element.ACTIVATION),
        )

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        width = self.hidden_size + self.query_heads * self.head_size + self.intermediate_size
        return _COPIES * step_tokens * width * sizes.weight


@dataclass(frozen=True, kw_only=True)
class FallbackLinear(LayerSpec):
    """With `output_runs` it is column-parallel: each rank computes its own part of each run.

    Otherwise it is row-parallel: each rank takes its own `inputs`, and the results are summed.
    """

    outputs: int
    inputs: Units
    output_runs: tuple[Units, ...] = ()  # several if it is fused, as `qkv_proj` is
    has_bias: bool = False
    is_transposed: bool = False  # its weight is [inputs, outputs], as in GPT-2

    @property
    def max_shards(self) -> int:
        runs = self.output_runs or [self.inputs]
        return min(each.heads[0] if each.heads else each.number for each in runs)

    def own_inputs(self, rank: Rank) -> range:
        return range(self.inputs.width) if self.output_runs else self.inputs.own(rank)

    def own_outputs(self, rank: Rank) -> list[range]:
        if not self.output_runs or rank.world_size == 1:
            return [range(self.outputs)]
        starts = accumulate((each.width for each in self.output_runs), initial=0)
        runs = zip(self.output_runs, starts, strict=False)
        return [shifted(each.own(rank), start) for each, start in runs]

    def weights(self, rank: Rank) -> Mapping[str, LinearWeight]:
        whole = (Source("weight"),), self.outputs, self.inputs.width
        return {
            f"run {index}": LinearWeight(*whole, rows, self.own_inputs(rank), self.has_bias)
            for index, rows in enumerate(self.own_outputs(rank))
        }


@dataclass(frozen=True, kw_only=True)
class FallbackExperts(LayerSpec):
    """Gated experts, which the model's own code routes to. Each rank has a slice of each."""

    hidden_size: int
    intermediate_size: int
    experts: int
    per_token: int
    activation: Activation

    @property
    def max_shards(self) -> int:
        return self.intermediate_size

    def weights(self, rank: Rank) -> Mapping[str, LinearWeight]:
        hidden, size = self.hidden_size, self.intermediate_size
        return mlp_weights([FUSED.sources("", size)], rank, hidden, size, False, self.experts)

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        inner = len(rank.share(self.intermediate_size))
        return sizes.cpu_experts_scratch(step_tokens * self.per_token, self.hidden_size, inner)


FallbackModule = FallbackLinear | FallbackExperts


class FallbackVocabulary(NamedTuple):
    """The names of the model's embedding and LM head, and what replaces the two."""

    embedding: str
    head: str
    spec: Vocabulary


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(ModelSpec):
    layers: tuple[FallbackLayer, ...]
    # The modules that Plimsoll's operations replace, by their names in transformers' model.
    modules: Mapping[str, FallbackModule]
    vocabulary: FallbackVocabulary | None
    # Those that transformers keeps, such as the norms'. Every rank holds them all, unquantized.
    replicated_parameters: int
    # Whether large matmuls are among what transformers keeps.
    computes_in_torch: bool = True

    def all_layers(self) -> Sequence[LayerSpec]:
        vocabulary = [self.vocabulary.spec] if self.vocabulary else []
        return [*vocabulary, *self.layers, *self.modules.values()]

    def replicated_bytes(self, dtype: str) -> int:
        return self.replicated_parameters * DTYPE_BYTES[dtype]

    def weight_bytes(self, rank: Rank, dtype: str) -> int:
        total = self.replicated_bytes(dtype)
        for (layer, key, quantized), count in self._matrix_counts.items():
            weight = layer.weights(rank)[key] if key else None
            for each in [weight] if weight else layer.weights(rank).values():
                assert isinstance(each, LinearWeight)
                total += count * each.matrix_bytes(DTYPE_BYTES[dtype], quantized)
        return total

    def compressible_bytes(self, rank: Rank) -> int:
        """transformers holds the replicated weights as they are."""
        replicated = self.replicated_bytes("float32") - self.replicated_bytes("bfloat16")
        return super().compressible_bytes(rank) - replicated

    def format_of(
        self, scope: str, weight: LinearWeight, expert: int = 0
    ) -> QuantizedFormat | None:
        """What the checkpoint's settings say, of a matrix of the module named `scope`."""
        quantization, module = self.quantization, self.modules.get(scope)
        if not (quantization.rules and module):
            return None
        if isinstance(module, FallbackExperts):
            source = weight.sources[0]
            name = ("gate_proj", "up_proj")[source.first_row > 0] if source.fused_rows else None
            return quantization.format_of(f"{scope}.{expert}.{name or source.name}")
        # The other quantizers pass over layers that are not torch's own Linear.
        takes_any = quantization.is_at_load or quantization.method in ("gptq", "awq")
        return quantization.format_of(scope) if takes_any or not module.is_transposed else None

    def require_shard_count(self, shard_count: int) -> None:
        if shard_count > self.max_shards:
            raise StartError(
                f"--num-shard is {shard_count}, but this model runs on at most {self.max_shards} "
                "shards: each needs an attention head, and a channel of every linear layer."
            )

    @cached_property
    def _matrix_counts(self) -> Counter[tuple[LayerSpec, str, QuantizedFormat | None]]:
        """By layer, weight and format. No weight's name stands for all of the layer's."""
        counts = Counter[tuple[LayerSpec, str, QuantizedFormat | None]]()
        if self.vocabulary:
            counts[self.vocabulary.spec, "", None] = 1
        for scope, module in self.modules.items():
            for key, weight in module.weights(Rank()).items():
                counts.update(
                    (module, key if weight.experts else "", self.format_of(scope, weight, expert))
                    for expert in range(max(1, weight.experts))
                )
        return counts
