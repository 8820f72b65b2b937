"""A checkpoint's `config.json`, understood or refused. Importing this does not load torch."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plimsoll_proto.errors import StartError

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}

# Keys that change the arithmetic, and the only values of each that are implemented.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "model_type": ("llama",),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "sliding_window": (),
    "quantization_config": (),
}


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    scaling: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelOptions:
    """What the user said about how to read a model."""

    quantize: str | None = None
    rope_scaling: str | None = None
    rope_factor: float | None = None
    allows_pickles: bool = False
    trusts_remote_code: bool = False


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_epsilon: float
    rope: Rope
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    dtype: str


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise StartError(f"{path} cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise StartError(f"{path} does not hold a JSON object.")
    return value


def read_architecture(folder: Path) -> Architecture:
    config = _without_nulls(read_json(folder / "config.json"))
    if "model_type" not in config:
        raise StartError("config.json has no model_type.")
    # transformers 5 gathers the rotary settings in one place; before, they were in two.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise StartError(f"config.json has the rotary settings {rope!r}, not an object.")
    config |= _without_nulls(rope)
    for key, values in _IMPLEMENTED.items():
        if key in config and config[key] not in values:
            choices = f" Supported: {', '.join(map(json.dumps, values))}." if values else ""
            raise StartError(
                f"config.json sets {key} to {json.dumps(config[key])}, "
                f"which Plimsoll does not implement.{choices}"
            )

    hidden_size, query_heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", query_heads)
    head_size = _count(config, "head_dim", hidden_size // query_heads)
    if query_heads % kv_heads:
        raise StartError(f"config.json has {query_heads} query heads for {kv_heads} KV heads.")
    if head_size % 2:
        raise StartError(f"config.json has a head size of {head_size}; rotary needs an even one.")
    return Architecture(
        vocab_size=_count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_count(config, "intermediate_size"),
        layers=_count(config, "num_hidden_layers"),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=_count(config, "max_position_embeddings", 2048),
        norm_epsilon=_number(config, "rms_norm_eps", 1e-6),
        rope=_read_rope(config),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        attention_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
        dtype=str(config.get("dtype") or config.get("torch_dtype") or "float32"),
    )


def _read_rope(config: dict[str, Any]) -> Rope:
    kind = str(config.get("rope_type") or config.get("type") or "default")
    if kind not in _ROPE_KEYS:
        raise StartError(
            f"config.json asks for the rotary type {kind!r}, which Plimsoll does not implement. "
            f"Supported: {', '.join(_ROPE_KEYS)}."
        )
    scaling = {key: _number(config, key) for key in _ROPE_KEYS[kind]}
    return Rope(_number(config, "rope_theta", 10_000), kind, scaling)


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _number(config: dict[str, Any], key: str, default: float | None = None) -> float:
    value = config.get(key, default)
    if value is None:
        raise StartError(f"config.json has no {key}.")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise StartError(f"config.json sets {key} to {json.dumps(value)}, not a positive number.")
    return float(value)


def _count(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = _number(config, key, default)
    if not value.is_integer():
        raise StartError(f"config.json sets {key} to {value}, not a whole number.")
    return int(value)
