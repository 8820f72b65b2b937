"""From the rotary settings of `config.json` and the user's flags to a `Rope`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from plimsoll_shard.spec.config_file import UnsupportedError, bad_value
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Schema, Switch, only

_ORIGINAL = "original_max_position_embeddings"


class _Unscaled(Schema):
    rope_theta: Number
    max_position_embeddings: Count
    original_max_position_embeddings: Count
    partial_rotary_factor: Annotated[Any, only(1)] = 1
    rope_interleaved: Annotated[Any, only(False)] = False
    # vLLM reads the first two, and Ministral 3 the third.
    rope_dim: Annotated[Any, only()] = None
    use_fope: Annotated[Any, only(False)] = False
    llama_4_scaling_beta: Annotated[Any, only(0)] = 0

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    def rope(self, size: int) -> Rope:
        return Rope(size, self.rope_theta)


class _Linear(_Unscaled):
    factor: Number

    def rope(self, size: int) -> Rope:
        return Rope(size, self.rope_theta, "linear", self.factor)


class _Llama3(_Linear):
    low_freq_factor: Number
    high_freq_factor: Number

    def rope(self, size: int) -> Rope:
        return replace(
            super().rope(size),
            kind="llama3",
            original_positions=self.original_max_position_embeddings,
            slow_turns=self.low_freq_factor,
            fast_turns=self.high_freq_factor,
        )


class _Yarn(_Unscaled):
    factor: Number | None = None
    beta_fast: Number = 32
    beta_slow: Number = 1
    truncate: Switch = True
    attention_factor: Number | None = None
    mscale: Number | Literal[0] = 0
    mscale_all_dim: Number | Literal[0] = 0
    # From YaRN's own code. DeepSeek-R1-0528-Qwen3-8B cancels the gain with it.
    attn_factor: Number = 1
    extrapolation_factor: Annotated[Any, only(1)] = 1
    apply_yarn_scaling: Annotated[Any, only(True)] = True

    @property
    def max_positions(self) -> int:
        """Qwen's instructions add YaRN, and leave max_position_embeddings as it was."""
        scaled = int(self.original_max_position_embeddings * self._factor)
        return max(self.max_position_embeddings, scaled)

    def rope(self, size: int) -> Rope:
        return Rope(
            size,
            self.rope_theta,
            "yarn",
            self._factor,
            original_positions=self.original_max_position_embeddings,
            slow_turns=self.beta_slow,
            fast_turns=self.beta_fast,
            truncates=self.truncate,
            gain=self.attention_factor or self._gain * self.attn_factor,
        )

    @property
    def _factor(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def _gain(self) -> float:
        growth = 0.1 * math.log(max(self._factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth


_TYPES: dict[str, type[_Unscaled]] = {
    "default": _Unscaled,
    "linear": _Linear,
    "llama3": _Llama3,
    "yarn": _Yarn,
}


def read_rope(
    size: int, config: Mapping[str, Any], section: Mapping[str, Any], options: ModelOptions
) -> tuple[Rope, int]:
    """Return the RoPE settings, and the longest context that they support.

    `section` is `rope_scaling` or `rope_parameters`, and `config` is the keys beside it. The
    user's flags replace the model's own scaling.
    """
    positions = config["max_position_embeddings"]
    values = {_ORIGINAL: positions, **config, **section, "max_position_embeddings": positions}
    if _ORIGINAL in config:  # as in transformers, this one wins over the one in the section
        values[_ORIGINAL] = config[_ORIGINAL]
    unscaled = _Unscaled.read(values)
    if options.rope_scaling or options.rope_factor:
        kind, factor = options.rope_scaling or "linear", options.rope_factor or 1
        original = unscaled.original_max_position_embeddings
        values = {"rope_theta": unscaled.rope_theta, "factor": factor, _ORIGINAL: original}
        values["max_position_embeddings"] = int(original * factor)
    elif named := values.get("rope_type") or values.get("type"):
        kind = str(named)
    elif section.get("factor", 1) == 1:
        kind = "default"
    else:
        problem = "but gives no rope_type to say how to scale by it"
        raise UnsupportedError(bad_value("factor", section["factor"], problem))
    if kind not in _TYPES:
        raise UnsupportedError(
            f"config.json asks for the rotary type {kind!r}, which Plimsoll does not implement. "
            f"Supported: {', '.join(_TYPES)}. --rope-factor 1 serves the model without scaling."
        )
    settings = _TYPES[kind].read(values)
    return settings.rope(size), settings.max_positions
