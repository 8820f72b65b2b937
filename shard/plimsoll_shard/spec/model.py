"""A checkpoint's `config.json`, understood or refused. Importing this does not load torch."""

from dataclasses import dataclass
from pathlib import Path

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec import unsupported
from plimsoll_shard.spec.config_file import Config, read_json
from plimsoll_shard.spec.families import FAMILIES, Traits
from plimsoll_shard.spec.files import refuse_adapter
from plimsoll_shard.spec.quantization import QuantizedFormat, read_format
from plimsoll_shard.spec.rope import Rope, read_rope


@dataclass(frozen=True)
class ModelOptions:
    """What the user said about how to read a model."""

    quantize: str | None = None
    rope_scaling: str | None = None
    rope_factor: float | None = None
    allows_pickles: bool = False
    trusts_remote_code: bool = False


@dataclass(frozen=True)
class Fallback:
    """Of a model that runs through transformers, which does all but its attention."""

    parameters: int
    scales: tuple[float, ...]  # of each layer's attention scores


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Traits):
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    dtype: str
    options: ModelOptions
    norm_epsilon: float = 0
    rope: Rope | None = None
    tied_embeddings: bool = False
    softcap: float = 0
    quantized: QuantizedFormat | None = None
    fallback: Fallback | None = None

    @property
    def is_native(self) -> bool:
        return self.fallback is None


def read_spec(folder: Path, options: ModelOptions | None = None) -> ModelSpec:
    """This loads torch and transformers if the model is not of one of the families."""
    options = options or ModelOptions()
    refuse_adapter(folder)
    stored = read_json(folder / "config.json")
    model_type = stored.get("model_type")
    if not isinstance(model_type, str):
        raise StartError("config.json has no model_type.")
    quantized = read_format(folder, Config(stored), options.quantize)
    unsupported.refuse_unread_keys(Config(stored), unsupported.OTHER_FILES)
    if model_type not in FAMILIES:
        if quantized or options.rope_scaling or options.rope_factor:
            what = f"{quantized.name} weights" if quantized else "--rope-scaling and --rope-factor"
            raise StartError(
                f"{what} are only for Plimsoll's own families ({', '.join(FAMILIES)}), "
                f"and this is a {model_type} model."
            )
        from plimsoll_shard.models.fallback.tracing import trace

        return trace(folder, Config(stored), options)

    family = FAMILIES[model_type]
    config = Config(family.defaults | stored)
    traits = family.read(config)
    rope, max_positions = read_rope(config, options.rope_scaling, options.rope_factor)
    hidden_size, query_heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", query_heads)
    head_size = config.count("head_dim", hidden_size // query_heads or None)
    if query_heads % kv_heads:
        raise StartError(f"config.json has {query_heads} query heads for {kv_heads} KV heads.")
    if head_size % 2:
        raise StartError(f"config.json has a head size of {head_size}; rotary needs an even one.")
    unsupported.refuse_other_classes(config, family.classes)
    unsupported.refuse_unread_keys(config, _unread_keys(config, traits, head_size))
    return ModelSpec(
        **vars(traits),
        model_type=model_type,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers"),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=max_positions,
        dtype=str(config.get("dtype") or config.get("torch_dtype") or "float32"),
        options=options,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        tied_embeddings=config.switch("tie_word_embeddings"),
        quantized=quantized,
    )


def _unread_keys(config: Config, traits: Traits, head_size: int) -> unsupported.NeutralValues:
    """Some keys only restate what a family does anyway, as Qwen3-Coder's `use_qk_norm` does."""
    return {
        **unsupported.ANY_MODEL,
        **unsupported.FAMILIES_ONLY,
        "qk_norm": (False, traits.head_norms),
        "use_qk_norm": (False, traits.head_norms),
        "rotary_dim": (head_size,),
        "query_pre_attn_scalar": (head_size,),
        # Despite its name, this has a 1 for each layer that is rotated.
        "no_rope_layers": ([], [1] * config.count("num_hidden_layers")),
    }
