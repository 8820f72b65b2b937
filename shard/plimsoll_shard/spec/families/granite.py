"""Granite: Llama, with four multipliers. Granite 4 has nine Mamba-2 layers to each of attention."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import bad_value
from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.family import Family
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.layers.experts import Experts, Routing, usual_namings
from plimsoll_shard.spec.layers.mlp import Mlp, Projections
from plimsoll_shard.spec.layers.recurrent import Mamba2
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.mixins import (
    ATTENTION_TYPES,
    MAMBA_TYPES,
    Taps,
    WithMamba,
    require_groups,
)
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Switch, only

_EXPERTS = "block_sparse_moe"


class Granite(Family, model_type="granite"):
    classes = ("GraniteForCausalLM",)
    falls_back = True

    attention_bias: Switch = False
    mlp_bias: Switch = False
    embedding_multiplier: Number = 1
    attention_multiplier: Number = 1
    residual_multiplier: Number = 1
    logits_scaling: Number = 1  # a divisor

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        return (
            Residual(self.norm("input_layernorm"), self.mixer(index, rope)),
            Residual(self.norm("post_attention_layernorm"), self.feed_forward()),
        )

    def mixer(self, index: int, rope: Rope | None) -> LayerSpec:
        bias, scale = self.attention_bias, self.attention_multiplier
        return Attention(**self.heads, rope=rope, scale=scale, qkv_bias=bias, output_bias=bias)

    def feed_forward(self) -> LayerSpec:
        size = self.intermediate_size
        return Mlp(hidden_size=self.hidden_size, intermediate_size=size, has_bias=self.mlp_bias)

    def residual_scale(self) -> float:
        return self.residual_multiplier

    def vocabulary(self) -> Vocabulary:
        scale, logit_scale = self.embedding_multiplier, 1 / self.logits_scaling
        return replace(super().vocabulary(), embedding_scale=scale, logit_scale=logit_scale)


class GraniteMoe(Granite, model_type="granitemoe"):
    classes = ("GraniteMoeForCausalLM",)

    num_local_experts: Count | Literal[0] = 8
    num_experts_per_tok: Count | Literal[0] = 2
    shared_intermediate_size: Count | Literal[0] = 0

    def feed_forward(self) -> LayerSpec:
        count, per_token, shared = self.num_local_experts, self.num_experts_per_tok, None
        if self.shared_intermediate_size:
            shared = Mlp(
                hidden_size=self.hidden_size,
                intermediate_size=self.shared_intermediate_size,
                name="shared_mlp",
                projections=Projections("input_linear", "input_linear", "output_linear"),
            )
        if shared and not count:
            return shared
        if not 0 < per_token <= count:
            problem = f"but there are {count} experts"
            raise StartError(bad_value("num_experts_per_tok", per_token, problem))
        stacked = Projections("input_linear.weight", "input_linear.weight", "output_linear.weight")
        return Experts(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            experts=count,
            routing=Routing(per_token, normalises=True),
            routers=(f"{_EXPERTS}.router.layer", f"{_EXPERTS}.router"),
            namings=((_EXPERTS, stacked), *usual_namings(_EXPERTS)),
            shared=shared,
        )


class GraniteMoeHybrid(GraniteMoe, WithMamba, model_type="granitemoehybrid"):
    classes = ("GraniteMoeHybridForCausalLM",)
    falls_back = False

    shared_intermediate_size: Count = 1024
    position_embedding_type: Annotated[str, only("rope", "nope")] = "nope"
    layer_types: list[Any] | None = None
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_expand: Count = 2
    mamba_d_conv: Taps = 4
    mamba_conv_bias: Switch = True
    mamba_proj_bias: Switch = False

    def mixer(self, index: int, rope: Rope | None) -> LayerSpec:
        known = (*MAMBA_TYPES, *ATTENTION_TYPES)
        if self.layer_types and self.layer_type("layer_types", index, known) in ATTENTION_TYPES:
            return super().mixer(index, rope if self.position_embedding_type == "rope" else None)
        width, heads = self.mamba_expand * self.hidden_size, self.mamba_n_heads
        if width % heads:
            problem = f"which does not divide the layer's {width} channels"
            raise StartError(bad_value("mamba_n_heads", heads, problem))
        require_groups("mamba_n_groups", self.mamba_n_groups, heads)
        return Mamba2(
            name="mamba",
            hidden_size=self.hidden_size,
            key_heads=self.mamba_n_groups,
            value_heads=heads,
            key_size=self.mamba_d_state,
            value_size=width // heads,
            taps=self.mamba_d_conv,
            epsilon=self.rms_norm_eps,
            has_bias=self.mamba_proj_bias,
            has_convolution_bias=self.mamba_conv_bias,
            step_limits=self.time_step_limit,
        )
