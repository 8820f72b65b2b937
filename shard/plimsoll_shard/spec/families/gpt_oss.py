"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases."""

from typing import Annotated

from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.experts import Experts, Routing
from plimsoll_shard.spec.layers.mlp import FUSED, SWIGLU_ALPHA, SWIGLU_LIMIT
from plimsoll_shard.spec.mixins import WithExperts, WithWindows
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Section, Switch, only


class GptOss(WithWindows, WithExperts, model_type="gpt_oss"):
    classes = ("GptOssForCausalLM",)
    usual_dtype = "bfloat16"

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    attention_bias: Switch = True
    sliding_window: Count | None = 128
    rms_norm_eps: Number = 1e-5
    num_experts_per_tok: Count = 4
    swiglu_alpha: Annotated[Number, only(SWIGLU_ALPHA)] = SWIGLU_ALPHA
    swiglu_limit: Annotated[Number, only(SWIGLU_LIMIT)] = SWIGLU_LIMIT
    max_position_embeddings: Count = 131_072
    rope_theta: Number = 150_000
    rope_parameters: Section = {
        "rope_type": "yarn",
        "factor": 32,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    }

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        attention = Attention(
            **self.heads,
            rope=rope,
            window=self.window(index, index % 2 == 0),
            has_sinks=True,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        experts = Experts(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            experts=self.experts,
            routing=Routing(self.num_experts_per_tok, normalises=True),
            activation="clamped_swiglu",
            has_bias=True,
            routers=("mlp.router",),
            namings=(("mlp.experts", FUSED._replace(is_interleaved=True, is_transposed=True)),),
        )
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(self.norm("post_attention_layernorm"), experts),
        )
