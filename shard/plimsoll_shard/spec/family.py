"""The base class of model families: the usual keys of `config.json`, and the shared defaults.

A family is what vLLM calls a model architecture. It has no forward pass: it turns `config.json`
into layer specs, from which `models/decoder.py` builds the model.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypedDict

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec import unsupported
from plimsoll_shard.spec.config_file import UnsupportedError, bad_value
from plimsoll_shard.spec.decoder import DecoderLayer, DecoderSpec, Residual, TensorNames
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.quantization import QuantizationConfig
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.rope_config import read_rope
from plimsoll_shard.spec.schema import Count, Number, Schema, Section, Switch, only

FULL, SLIDING = "full_attention", "sliding_attention"
# By transformers' names for them.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
ActivationName = Annotated[str, only(*ACTIVATIONS)]

# By `model_type`. Defining a family adds it.
FAMILIES: dict[str, type["Family"]] = {}


class Heads(TypedDict):
    hidden_size: int
    query_heads: int
    kv_heads: int
    head_size: int


class Family(Schema):
    """A family is a subclass, as in `class Llama(Family, model_type="llama")`.

    Its fields are the keys that it reads, with transformers' defaults. `layer` gives its layers.
    A key in `unsupported.py` is refused unless the family has a field for it.
    """

    # What `architectures` may name.
    classes: ClassVar[tuple[str, ...]]
    tensor_names: ClassVar[tuple[TensorNames, ...]] = (TensorNames(),)
    final_norm: ClassVar[str] = "norm"
    usual_dtype: ClassVar[str] = "float32"  # of a checkpoint that does not state its own
    overflows_float16: ClassVar[bool] = False
    # If True, a config with a setting that the family does not implement runs on the transformers
    # fallback. If False, it is refused.
    falls_back: ClassVar[bool] = False

    model_type: str
    dtype: Any = None
    torch_dtype: Any = None  # its name in transformers 4

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Number = 1e-6
    tie_word_embeddings: Switch = False

    max_position_embeddings: Count = 2048
    rope_theta: Number = 10_000
    rope_scaling: Section = {}
    rope_parameters: Section = {}  # where transformers 5 keeps the two above

    def __init_subclass__(cls, model_type: str | None = None) -> None:
        super().__init_subclass__()
        if model_type:
            FAMILIES[model_type] = cls

    @abstractmethod
    def layer(self, index: int, rope: Rope) -> DecoderLayer: ...

    def norm(self, name: str, size: int | None = None) -> RmsNorm:
        return RmsNorm(name, size or self.hidden_size, self.rms_norm_eps)

    def qk_norms(self) -> tuple[RmsNorm, RmsNorm]:
        size = self.head_size
        return self.norm("self_attn.q_norm", size), self.norm("self_attn.k_norm", size)

    def vocabulary(self) -> Vocabulary:
        is_tied = self.tie_word_embeddings
        return Vocabulary(vocab_size=self.vocab_size, hidden_size=self.hidden_size, is_tied=is_tied)

    def residual_scale(self) -> float:
        return 1

    def prologue(self) -> LayerSpec | None:
        return None

    def skipped_tensors(self) -> list[str]:
        """The prefixes of tensors that a checkpoint may have, and that the decoder does not use."""
        return []

    def rope_section(self) -> Section:
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        section: Section = getattr(self, key)
        if any(isinstance(value, dict) for value in section.values()):
            problem = "but all layers must have the same rotary settings"
            raise UnsupportedError(bad_value(key, section, problem))
        return section

    def rope(self, options: ModelOptions) -> tuple[Rope, int]:
        """Return the RoPE settings, and the longest context that they support."""
        config = self.other_keys | {"max_position_embeddings": self.max_position_embeddings}
        config["rope_theta"] = self.rope_theta
        if "rope_theta" not in self.model_fields_set:
            # A transformers 5 config keeps rope_theta in rope_parameters. It still applies if the
            # user adds rope_scaling to the file, as Qwen's instructions say to.
            config["rope_theta"] = self.rope_parameters.get("rope_theta", self.rope_theta)
        return read_rope(self.rotary_size, config, self.rope_section(), options)

    @property
    def head_size(self) -> int:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        if not size:
            raise StartError("config.json has no head_dim.")
        if size % 2:
            raise StartError(f"config.json has a head size of {size}; rotary needs an even one.")
        return size

    @property
    def rotary_size(self) -> int:
        return self.head_size

    def layer_type(self, key: str, index: int, known: Collection[str]) -> str:
        """A layer's entry in the list of that name."""
        types: Sequence[Any] = getattr(self, key)
        if len(types) != self.num_hidden_layers or types[index] not in tuple(known):
            raise StartError(bad_value(key, types, f"not {' or '.join(known)} for each layer"))
        return str(types[index])

    @property
    def heads(self) -> Heads:
        """The sizes that `Attention` takes."""
        queries = self.num_attention_heads
        kv = self.num_key_value_heads or queries
        if queries % kv:
            raise StartError(f"config.json has {queries} query heads for {kv} KV heads.")
        return Heads(
            hidden_size=self.hidden_size, query_heads=queries, kv_heads=kv, head_size=self.head_size
        )

    @property
    def other_keys(self) -> dict[str, Any]:
        """The keys of `config.json` that the family has no field for."""
        return self.model_extra or {}

    def spec(self, options: ModelOptions, quantization: QuantizationConfig) -> DecoderSpec:
        rope, max_positions = self.rope(options)
        layers = [self.layer(index, rope) for index in range(self.num_hidden_layers)]
        spec = DecoderSpec(
            model_type=self.model_type,
            vocab_size=self.vocab_size,
            max_positions=max_positions,
            dtype=str(self.dtype or self.torch_dtype or self.usual_dtype),
            options=options,
            quantization=quantization,
            overflows_float16=self.overflows_float16,
            vocabulary=self.vocabulary(),
            layers=tuple(
                tuple(_drop_wide_window(each, max_positions) for each in x) for x in layers
            ),
            final_norm=self.norm(self.final_norm),
            residual_multiplier=self.residual_scale(),
            prologue=self.prologue(),
            tensor_names=self.tensor_names,
            skipped_tensors=tuple(self.skipped_tensors()),
        )
        unsupported.refuse_other_classes(dict(self), self.classes)
        unsupported.refuse_unread_keys(self.other_keys, self._neutral_values(spec))
        return spec

    def _neutral_values(self, spec: DecoderSpec) -> unsupported.NeutralValues:
        """For each unsupported key, the values that change nothing and are therefore accepted.

        Some keys only restate what a family does anyway, as Qwen3-Coder's `use_qk_norm` does.
        """
        has_qk_norms = any(isinstance(x, Attention) and x.qk_norms for x in spec.all_layers())
        return {
            **unsupported.ANY_MODEL,
            **unsupported.FAMILIES_ONLY,
            "qk_norm": (False, has_qk_norms),
            "use_qk_norm": (False, has_qk_norms),
            "rotary_dim": (self.rotary_size,),
            "query_pre_attn_scalar": (self.head_size,),
            "layer_types": ([FULL] * self.num_hidden_layers,),
            # Despite its name, this has a 1 for each layer that uses RoPE.
            "no_rope_layers": ([], [1] * self.num_hidden_layers),
        }


def _drop_wide_window(residual: Residual, max_positions: int) -> Residual:
    """A window that covers the whole context is full attention, which has the simpler cache."""
    layer = residual.layer
    if isinstance(layer, Attention) and layer.window >= max_positions:
        return residual._replace(layer=replace(layer, window=0))
    return residual
