"""How each family differs from Llama. This does not load torch.

A family is a function from its `config.json` to its `Traits`, the classes that it stands for, and
the values that transformers takes for the keys that a file leaves out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import Config

_BAICHUAN_2_VOCABULARY = 125_696


@dataclass(frozen=True)
class Mixture:
    experts: int
    per_token: int
    intermediate_size: int
    normalises: bool
    # The other layers have one plain MLP.
    layers: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Traits:
    # For each layer, how many tokens one sees. 0 is all.
    windows: tuple[int, ...]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    # The tensor that holds the queries, keys and values, if they are in one.
    fused_qkv: str | None = None
    mixture: Mixture | None = None


class Family(NamedTuple):
    read: Callable[[Config], Traits]
    classes: tuple[str, ...]  # that `architectures` may name
    defaults: dict[str, Any]


def _llama(config: Config) -> Traits:
    config.allow("sliding_window")
    bias = config.switch("attention_bias")
    return Traits(
        windows=_windows(config),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=config.switch("mlp_bias"),
    )


def _baichuan(config: Config) -> Traits:
    # The models share a type and their tensors' names. Only their own code says how they differ.
    if "max_position_embeddings" not in config or config.get("hidden_size") == 5120:
        problem = "a Baichuan-13B, whose ALiBi attention"
    elif (
        config.get("architectures") != ["BaiChuanForCausalLM"]
        or config.get("vocab_size") == _BAICHUAN_2_VOCABULARY
    ):
        problem = "a Baichuan2, whose normalised output layer"
    else:
        return replace(_llama(config), fused_qkv="W_pack")
    raise StartError(
        f"config.json describes {problem} Plimsoll does not implement. "
        "Of this family it serves Baichuan-7B (BaiChuanForCausalLM)."
    )


def _mistral(config: Config) -> Traits:
    return Traits(windows=_windows(config))


def _mixtral(config: Config) -> Traits:
    layers = tuple(range(config.count("num_hidden_layers")))
    mixture = _mixture(config, config.count("intermediate_size"), True, layers)
    return Traits(windows=_windows(config), mixture=mixture)


def _qwen2(config: Config) -> Traits:
    return Traits(windows=_switched_windows(config), qkv_bias=True)


def _qwen3(config: Config) -> Traits:
    bias, windows = config.switch("attention_bias"), _switched_windows(config)
    return Traits(windows=windows, qkv_bias=bias, output_bias=bias, head_norms=True)


def _qwen3_moe(config: Config) -> Traits:
    step, dense = config.count("decoder_sparse_step", 1), config.sequence("mlp_only_layers")
    every = range(step - 1, config.count("num_hidden_layers"), step)
    layers = tuple(index for index in every if index not in dense)
    size, normalises = config.count("moe_intermediate_size"), config.switch("norm_topk_prob")
    # Its window applies to every layer, whatever max_window_layers says.
    traits = _qwen3(Config(config | {"max_window_layers": 0}))
    return replace(traits, mixture=_mixture(config, size, normalises, layers))


def _mixture(config: Config, size: int, normalises: bool, layers: tuple[int, ...]) -> Mixture:
    experts = config.count("num_experts" if "num_experts" in config else "num_local_experts")
    per_token = config.count("num_experts_per_tok")
    if per_token > experts:
        raise config.complaint("num_experts_per_tok", f"but there are {experts} experts")
    return Mixture(experts, per_token, size, normalises, layers)


def _switched_windows(config: Config) -> tuple[int, ...]:
    if not config.switch("use_sliding_window"):
        return _windows(Config(config | {"sliding_window": None}))
    first = 0 if config.get("max_window_layers") == 0 else config.count("max_window_layers", 28)
    return _windows(config, first)


def _windows(config: Config, first: int = 0) -> tuple[int, ...]:
    """The window applies from layer `first` on, unless `layer_types` says where."""
    layers = range(config.count("num_hidden_layers"))
    window = config.count("sliding_window") if "sliding_window" in config else 0
    if "layer_types" not in config:
        return tuple(window if index >= first else 0 for index in layers)
    by_type = {"full_attention": 0} | ({"sliding_attention": window} if window else {})
    types = [str(name) for name in config.sequence("layer_types")]
    if len(types) != len(layers) or not by_type.keys() >= set(types):
        raise config.complaint("layer_types", f"not {' or '.join(by_type)} for each layer")
    return tuple(by_type[name] for name in types)


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_MIXTRAL = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}

FAMILIES = {
    # Llama and Mistral differ only in the window, and merged models mix up their names.
    "llama": Family(_llama, ("LlamaForCausalLM", "MistralForCausalLM"), {}),
    "baichuan": Family(_baichuan, ("BaiChuanForCausalLM",), {}),
    "mistral": Family(
        _mistral,
        ("MistralForCausalLM", "MinistralForCausalLM", "LlamaForCausalLM"),
        _MISTRAL | {"sliding_window": 4096},
    ),
    "mixtral": Family(_mixtral, ("MixtralForCausalLM",), _MISTRAL | _MIXTRAL),
    "qwen2": Family(_qwen2, ("Qwen2ForCausalLM",), _QWEN),
    "qwen3": Family(_qwen3, ("Qwen3ForCausalLM",), _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family(
        _qwen3_moe,
        ("Qwen3MoeForCausalLM",),
        _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
    ),
}
