"""LFM2: most layers have a short gated convolution in place of attention."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from plimsoll_proto.sizes import round_up
from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.family import FULL, Family
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.layers.experts import Experts, usual_namings
from plimsoll_shard.spec.layers.mlp import NUMBERED, Mlp
from plimsoll_shard.spec.layers.recurrent import ShortConvolution
from plimsoll_shard.spec.mixins import Taps, WithSigmoidRouting
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Switch, only


class Lfm2(Family, model_type="lfm2"):
    classes = ("Lfm2ForCausalLM",)
    final_norm = "embedding_norm"

    intermediate_size: Count = Field(
        validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    block_auto_adjust_ff_dim: Switch = True
    block_ffn_dim_multiplier: Number | None = 1
    block_multiple_of: Count = 256
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Number = Field(1e-5, validation_alias="norm_eps")
    tie_word_embeddings: Switch = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    max_position_embeddings: Count = 128_000
    rope_theta: Number = 1e6

    layer_types: list[Any] | None = None
    full_attn_idxs: list[Any] | None = None
    taps: Taps = Field(3, validation_alias="conv_L_cache")
    conv_bias: Switch = False

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        is_attention = self.full_attn_idxs is None or index in self.full_attn_idxs
        if self.layer_types is not None:
            is_attention = self.layer_type("layer_types", index, ("conv", FULL)) == FULL
        mixer: LayerSpec = ShortConvolution(
            hidden_size=self.hidden_size, taps=self.taps, has_bias=self.conv_bias
        )
        if is_attention:
            query, key = (self.norm(f"self_attn.{x}_layernorm", self.head_size) for x in "qk")
            mixer = Attention(
                **self.heads, rope=rope, qk_norms=(query, key), output_name="out_proj"
            )
        return (
            Residual(self.norm("operator_norm"), mixer),
            Residual(self.norm("ffn_norm"), self.feed_forward(index)),
        )

    def feed_forward(self, index: int) -> LayerSpec:
        size = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier is not None:
                size = round_up(int(self.block_ffn_dim_multiplier * size), self.block_multiple_of)
        return Mlp(
            hidden_size=self.hidden_size,
            intermediate_size=size,
            name="feed_forward",
            projections=NUMBERED,
        )


class Lfm2Moe(Lfm2, WithSigmoidRouting, model_type="lfm2_moe"):
    classes = ("Lfm2MoeForCausalLM",)

    block_auto_adjust_ff_dim: Annotated[Switch, only(False)] = False
    num_dense_layers: Count | Literal[0] = 2
    moe_intermediate_size: Count = 1792
    num_experts: Count | None = 32
    num_experts_per_tok: Count = 4
    use_expert_bias: Switch = True

    def feed_forward(self, index: int) -> LayerSpec:
        if index < self.num_dense_layers:
            return super().feed_forward(index)
        return Experts(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            experts=self.experts,
            routing=self.routing,
            routers=("feed_forward.gate",),
            namings=usual_namings("feed_forward", first=NUMBERED),
            score_bias="feed_forward.expert_bias" if self.use_expert_bias else None,
        )
