"""From the rotary settings of `config.json` and the user's flags to a `Rope`."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import UnsupportedError, bad_value
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Schema, Switch, only

log = logging.getLogger(__name__)

_ORIGINAL = "original_max_position_embeddings"


class _Unscaled(Schema):
    rope_theta: Number
    max_position_embeddings: Count
    original_max_position_embeddings: Count
    # A family that rotates only a part of each head takes this out, and passes that part's size.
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
            latent_gain=1 + self.mscale_all_dim * self._growth,
        )

    @property
    def _factor(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def _growth(self) -> float:
        return 0.1 * math.log(max(self._factor, 1))

    @property
    def _gain(self) -> float:
        growth = self._growth
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth


class _Proportional(_Unscaled):
    factor: Number = 1
    partial_rotary_factor: Number = 1

    def rope(self, size: int) -> Rope:
        proportion = self.partial_rotary_factor
        return Rope(size, self.rope_theta, "proportional", self.factor, proportion=proportion)


class _LongRope(_Unscaled):
    """transformers changes from the short factors to the long ones as a sequence grows.

    That would change keys that are in the cache. So, as in vLLM, one set applies to all sequences.
    """

    short_factor: list[Number]
    long_factor: list[Number]
    factor: Number | None = None
    attention_factor: Number | None = None
    requested_context: int

    @property
    def max_positions(self) -> int:
        original = self.original_max_position_embeddings
        return self.max_position_embeddings if self._is_long else original

    def rope(self, size: int) -> Rope:
        key = "long_factor" if self._is_long else "short_factor"
        if len(divisors := getattr(self, key)) != size // 2:
            raise StartError(bad_value(key, divisors, f"not a list of {size // 2} numbers"))
        original, longest = self.original_max_position_embeddings, self.max_position_embeddings
        if self.max_positions < longest:
            log.info(
                f"Serving the model's original context of {original:,} tokens. A larger "
                f"--max-total-tokens, up to {longest:,}, turns on LongRoPE for all requests."
            )
        elif self._is_long:
            log.info(f"The context is past {original:,} tokens, so all requests use LongRoPE.")
        factor = max(self.factor or longest / original, 1)
        gain = self.attention_factor or math.sqrt(1 + math.log(factor, max(original, 2)))
        return Rope(size, self.rope_theta, "longrope", gain=gain, divisors=tuple(divisors))

    @property
    def _is_long(self) -> bool:
        return self.requested_context > self.original_max_position_embeddings


_TYPES: dict[str, type[_Unscaled]] = {
    "default": _Unscaled,
    "linear": _Linear,
    "llama3": _Llama3,
    "yarn": _Yarn,
    "longrope": _LongRope,
    "proportional": _Proportional,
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
    if options.rope_scaling or options.rope_factor:
        unscaled = _Unscaled.read(values)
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
    settings = _TYPES[kind].read(values | {"requested_context": options.context})
    return settings.rope(size), settings.max_positions
