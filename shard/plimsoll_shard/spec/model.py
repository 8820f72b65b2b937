"""A model as a list of layer specs, and what follows from that list for one rank."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import Any

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.adapters import Adapter
from plimsoll_shard.spec.cache import Fp8Type, PageLayout, lay_out_pages
from plimsoll_shard.spec.layers.base import CostlyInput, LayerSpec
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.partition import Rank, all_ranks
from plimsoll_shard.spec.quantization import UNQUANTIZED, QuantizationConfig
from plimsoll_shard.spec.vision import VisionSpec
from plimsoll_shard.spec.workspace import DTYPE_BYTES, Buffer, ElementBytes, logit_rows


@dataclass(frozen=True)
class ModelOptions:
    """What the user said about how to read a model."""

    quantize: str | None = None
    kv_cache_dtype: Fp8Type | None = None  # None is the model's dtype
    rope_scaling: str | None = None
    rope_factor: float | None = None
    config_overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    context: int = 0  # the longest that the user's limits ask for, if they do
    allows_pickles: bool = False
    trusts_remote_code: bool = False
    # If set, a checkpoint's vision tower is left out.
    text_only: bool = False
    # The most tokens that an image may become. None leaves it to the model and the device.
    max_image_tokens: int | None = None
    on_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    """A model's description, without torch.

    The launcher creates it, `plimsoll plan` estimates memory from it, and each shard builds its
    slice of the model from it.
    """

    model_type: str
    vocab_size: int
    max_positions: int
    dtype: str  # the checkpoint's
    options: ModelOptions
    quantization: QuantizationConfig = UNQUANTIZED
    # Whether its activations exceed float16's largest value, 65,504.
    overflows_float16: bool = False
    # None if only text is served. The methods below leave it out.
    vision: VisionSpec | None = None
    # Plans count them from 1. `adapter_reader.with_adapters` sets them.
    adapters: tuple[Adapter, ...] = ()

    @abstractmethod
    def all_layers(self) -> Sequence[LayerSpec]:
        """Everything that has weights, a cache or a workspace, in the order in which it runs."""

    @abstractmethod
    def weight_bytes(self, rank: Rank, dtype: str) -> int:
        """With the LM head as floats, and no weights compressed."""

    def cpu_weight_bytes(self, rank: Rank, dtype: str) -> int:
        """For the CPU kernels. It leaves out compression, which depends on the weights' values."""
        total, quantized = self.weight_bytes(rank, dtype), self.quantization.head_format(dtype)
        for layer in self._layer_counts:
            if isinstance(layer, Vocabulary):
                head, item = layer.matrix(rank, layer.name), DTYPE_BYTES[dtype]
                total += head.matrix_bytes(item, quantized) - head.matrix_bytes(item, None)
        return total

    def compressible_bytes(self, rank: Rank) -> int:
        """The part of `cpu_weight_bytes` in bfloat16 that is matrices which are not quantized."""
        # Nothing else grows in float32, where these take twice the bytes.
        total = self.weight_bytes(rank, "float32") - self.weight_bytes(rank, "bfloat16")
        for layer in self._layer_counts:
            if isinstance(layer, Vocabulary) and self.quantization.head_format("bfloat16"):
                total -= layer.matrix(rank, layer.name).matrix_bytes(DTYPE_BYTES["bfloat16"], None)
        return total

    def adapter_bytes(self, rank: Rank, dtype: str) -> int:
        """The weights of all LoRA adapters."""
        return 0

    @property
    def max_shards(self) -> int:
        return min(layer.max_shards for layer in self._layer_counts)

    @property
    def costly_input(self) -> CostlyInput:
        return reduce(or_, (layer.costly_input for layer in self._layer_counts))

    def require_shard_count(self, shard_count: int) -> None:
        if shard_count > self.max_shards:
            narrowest = min(self._layer_counts, key=lambda layer: layer.max_shards)
            raise StartError(
                f"--num-shard is {shard_count}, but this model runs on at most {self.max_shards} "
                f"shards: its {type(narrowest).__name__.lower()} cannot be split any further."
            )

    def workspace_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        layers = self._layer_counts
        buffers, lora_row = self._adapter_workspace(rank)
        buffers |= {buffer for layer in layers for buffer in layer.workspace(rank)}
        scratch = max(layer.scratch_bytes(rank, step_tokens, sizes) for layer in layers)
        return max(scratch, step_tokens * lora_row) + sum(
            (step_tokens if chunks is None else chunks * logit_rows(sizes.on_gpu))
            * width
            * sizes.of(element)
            for _, width, element, chunks in buffers
        )

    def page_layouts(self, shard_count: int, dtype: str) -> list[PageLayout]:
        """Each rank's layout of the KV cache's pages."""
        layers, caches_by_rank = self.all_layers(), []
        item_bytes = 1 if self.options.kv_cache_dtype else DTYPE_BYTES[dtype]
        for rank in all_ranks(shard_count):
            caches = {layer: layer.cache(rank, item_bytes) for layer in self._layer_counts}
            caches_by_rank.append([cache for layer in layers if (cache := caches[layer])])
        return lay_out_pages(caches_by_rank)

    def _adapter_workspace(self, rank: Rank) -> tuple[set[Buffer], int]:
        """The buffers that LoRA adapters add, and their kernel's scratch bytes for each row."""
        return set(), 0

    @cached_property
    def _layer_counts(self) -> Counter[LayerSpec]:
        return Counter(self.all_layers())
