"""Groups of `config.json` keys that several families read in the same way."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import bad_value
from plimsoll_shard.spec.family import FULL, SLIDING, Family
from plimsoll_shard.spec.layers.experts import Routing
from plimsoll_shard.spec.schema import Count, Number, Schema, Section, Switch, only

_PARTIAL = "partial_rotary_factor"


class WithWindows(Family):
    """The keys of a family whose layers may have a sliding window."""

    sliding_window: Count | None = None
    layer_types: list[Any] | None = None

    def window(self, index: int, by_default: bool = True) -> int:
        """The layer's sliding window, or 0 for full attention.

        `by_default` says whether the layer has a window if the config has no `layer_types`.
        """
        window = self.sliding_window or 0
        if self.layer_types is None:
            return window if by_default else 0
        known = [FULL, SLIDING] if window else [FULL]
        return window if self.layer_type("layer_types", index, known) == SLIDING else 0


class WithPartialRope(Family):
    """The keys of a family that rotates only the first channels of each head."""

    partial_rotary_factor: Number = 1

    @property
    def rotary_size(self) -> int:
        values = {_PARTIAL: self.partial_rotary_factor} | self.rope_parameters | self.rope_scaling
        factor = _RotaryFactor.read(values).partial_rotary_factor
        size = int(self.head_size * factor)
        if factor > 1 or not size or size % 2:
            problem = f"which does not give an even part of a head of {self.head_size}"
            raise StartError(bad_value(_PARTIAL, factor, problem))
        return size

    def rope_section(self) -> Section:
        return super().rope_section() | {_PARTIAL: 1}


class _RotaryFactor(Schema):
    partial_rotary_factor: Number


class WithExperts(Family):
    """The keys of a mixture of experts."""

    # transformers takes any of these names.
    num_experts: Count | None = None
    num_local_experts: Count | None = None
    n_routed_experts: Count | None = None
    num_experts_per_tok: Count

    @property
    def experts(self) -> int:
        experts = self.num_experts or self.num_local_experts or self.n_routed_experts
        per_token = self.num_experts_per_tok
        if not experts:
            raise StartError("config.json has no num_local_experts.")
        if per_token > experts:
            problem = f"but there are {experts} experts"
            raise StartError(bad_value("num_experts_per_tok", per_token, problem))
        return experts


class WithSigmoidRouting(WithExperts):
    """The keys of DeepSeek V3's routing, which later families took over."""

    scoring_func: Annotated[str, only("sigmoid")] = "sigmoid"
    topk_method: Annotated[str, only("noaux_tc")] = "noaux_tc"
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: Switch = True
    routed_scaling_factor: Number = 1

    @property
    def routing(self) -> Routing:
        groups, top_groups, per_token = self.n_group, self.topk_group, self.num_experts_per_tok
        size, rest = divmod(self.experts, groups)
        if rest or (groups > 1 and size < 2):
            problem = f"but {self.experts} experts do not make so many equal groups of two or more"
            raise StartError(bad_value("n_group", groups, problem))
        if top_groups > groups or top_groups * size < per_token:
            problem = f"but a token takes {per_token} experts from {groups} groups of {size}"
            raise StartError(bad_value("topk_group", top_groups, problem))
        scale = self.routed_scaling_factor
        return Routing(per_token, self.norm_topk_prob, "sigmoid", groups, top_groups, scale)


def _unwrap_float(value: Any) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}, which JSON lacks."""
    return value.get("__float__", value) if isinstance(value, Mapping) else value


# Of a causal convolution. With fewer than two it would have no state.
Taps = Annotated[Count, Field(ge=2)]
_Limit = Annotated[float, BeforeValidator(_unwrap_float), Field(ge=0)]


class WithMamba(Family):
    """The keys of a hybrid of Mamba-2 and attention."""

    time_step_limit: tuple[_Limit, _Limit] = (0, math.inf)


# The names that transformers 4 and 5 have for these layers.
MAMBA_TYPES, ATTENTION_TYPES = ("mamba", "linear_attention"), ("attention", FULL)


def require_groups(key: str, groups: int, heads: int) -> None:
    if heads % groups:
        raise StartError(bad_value(key, groups, f"which does not divide the layer's {heads} heads"))
