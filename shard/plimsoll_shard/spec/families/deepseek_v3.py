"""DeepSeek V3 and R1, and the models built like them: latent attention, and sigmoid routing."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from plimsoll_shard.spec.decoder import DecoderLayer, Residual, layer_scope
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.layers.experts import Experts
from plimsoll_shard.spec.layers.latent_attention import LatentAttention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.mixins import WithSigmoidRouting
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Switch, only
from plimsoll_shard.spec.wrapper import Wrapper, add_wrapper, in_any_layout

# The norms of the two latents have this, whatever `rms_norm_eps` says.
_LATENT_EPSILON = 1e-6


def layers_after(layers: int, count: int) -> list[str]:
    """The prefixes of multi-token prediction heads, which are numbered as further layers."""
    return in_any_layout(*map(layer_scope, range(layers, layers + count)))


class WithDeepseekExperts(WithSigmoidRouting):
    """A few dense layers, and then routed experts beside shared ones."""

    first_k_dense_replace: Count | Literal[0] = 1
    moe_layer_freq: Annotated[Any, only(1)] = 1
    moe_intermediate_size: Count
    n_shared_experts: Count | Literal[0] = 1
    num_experts_per_tok: Count = 8
    num_nextn_predict_layers: Count | Literal[0] = Field(
        1, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )

    def around(self, attention: LayerSpec, index: int) -> DecoderLayer:
        mlp = Mlp(hidden_size=self.hidden_size, intermediate_size=self.intermediate_size)
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        shared = replace(mlp, intermediate_size=shared_size, name="mlp.shared_experts")
        experts = Experts(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            experts=self.experts,
            routing=self.routing,
            score_bias="mlp.gate.e_score_correction_bias",
            shared=shared if shared_size else None,
        )
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(
                self.norm("post_attention_layernorm"), mlp if self.is_dense(index) else experts
            ),
        )

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def skipped_tensors(self) -> list[str]:
        return layers_after(self.num_hidden_layers, self.num_nextn_predict_layers)


class DeepseekV3(WithDeepseekExperts, model_type="deepseek_v3"):
    classes = ("DeepseekV3ForCausalLM",)

    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    head_dim: Count | None = Field(64, validation_alias="qk_rope_head_dim")
    qk_nope_head_dim: Count = 128
    v_head_dim: Count = 128
    rope_interleave: Switch = True
    attention_bias: Switch = False
    max_position_embeddings: Count = 4096

    first_k_dense_replace: Count | Literal[0] = 3
    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: Number = 2.5

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        query_norm = None
        if self.q_lora_rank:
            query_norm = RmsNorm("self_attn.q_a_layernorm", self.q_lora_rank, _LATENT_EPSILON)
        attention = LatentAttention(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            unrotated_size=self.qk_nope_head_dim,
            value_size=self.v_head_dim,
            rope=rope,
            is_rope_interleaved=self.rope_interleave,
            scale=rope.latent_gain**2 * (self.qk_nope_head_dim + rope.size) ** -0.5,
            latent_norm=RmsNorm("self_attn.kv_a_layernorm", self.kv_lora_rank, _LATENT_EPSILON),
            query_norm=query_norm,
            has_bias=self.attention_bias,
        )
        return self.around(attention, index)


class KimiK2(DeepseekV3, model_type="kimi_k2"):
    pass


add_wrapper(
    "kimi_k25",
    Wrapper(
        "KimiK25ForConditionalGeneration",
        text_types=("deepseek_v3", "kimi_k2"),
        towers=("vision_tower", "mm_projector"),
    ),
)
