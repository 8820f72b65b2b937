"""GLM-4.5 to 4.7: DeepSeek V3's experts, with grouped-query attention or, in Flash, latent."""

from typing import Any, Literal

from plimsoll_shard.spec.decoder import DecoderLayer
from plimsoll_shard.spec.families.deepseek_v3 import DeepseekV3, WithDeepseekExperts
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.mixins import WithPartialRope
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Switch


class Glm4Moe(WithDeepseekExperts, WithPartialRope, model_type="glm4_moe"):
    classes = ("Glm4MoeForCausalLM",)
    falls_back = True

    num_key_value_heads: Count | None = 8
    attention_bias: Switch = False
    use_qk_norm: Switch = False
    partial_rotary_factor: Number = 0.5
    rms_norm_eps: Number = 1e-5
    max_position_embeddings: Count = 131_072

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        norms = self.qk_norms() if self.use_qk_norm else None
        attention = Attention(**self.heads, rope=rope, qk_norms=norms, qkv_bias=self.attention_bias)
        return self.around(attention, index)


class Glm4MoeLite(DeepseekV3, model_type="glm4_moe_lite"):
    classes = ("Glm4MoeLiteForCausalLM",)

    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    rms_norm_eps: Number = 1e-5
    max_position_embeddings: Count = 202_752

    mlp_layer_types: list[Any] | None = None
    first_k_dense_replace: Count | Literal[0] = 1
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Number = 1.8

    def is_dense(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return super().is_dense(index)
        return self.layer_type("mlp_layer_types", index, ("dense", "sparse")) == "dense"
