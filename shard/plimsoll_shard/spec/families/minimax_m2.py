"""MiniMax-M2: Mixtral, with sigmoid routing, and QK norms that span all heads."""

from typing import Annotated, Literal

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import bad_value
from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.families.deepseek_v3 import layers_after
from plimsoll_shard.spec.families.mixtral import NAMINGS, ROUTERS
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.experts import Experts
from plimsoll_shard.spec.mixins import (
    WithPartialRope,
    WithSigmoidRouting,
)
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Switch, only


class MiniMaxM2(WithSigmoidRouting, WithPartialRope, model_type="minimax_m2"):
    classes = ("MiniMaxM2ForCausalLM",)
    usual_dtype = "bfloat16"
    falls_back = True

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    rotary_dim: Count | None = None
    use_qk_norm: Annotated[Switch, only(True)] = True
    qk_norm_type: Annotated[str, only("per_layer")] = "per_layer"
    num_experts_per_tok: Count = 8
    use_routing_bias: Annotated[Switch, only(True)] = True
    num_mtp_modules: Count | Literal[0] = 0
    max_position_embeddings: Count = 196_608
    rope_theta: Number = 5e6

    @property
    def rotary_size(self) -> int:
        if self.rotary_dim and (self.rotary_dim % 2 or self.rotary_dim > self.head_size):
            problem = f"not an even part of a head of {self.head_size}"
            raise StartError(bad_value("rotary_dim", self.rotary_dim, problem))
        return self.rotary_dim or super().rotary_size

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        heads = self.heads
        query_norm = self.norm("self_attn.q_norm", heads["query_heads"] * self.head_size)
        key_norm = self.norm("self_attn.k_norm", heads["kv_heads"] * self.head_size)
        attention = Attention(
            **heads, rope=rope, qk_norms=(query_norm, key_norm), norms_span_heads=True
        )
        experts = Experts(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            experts=self.experts,
            routing=self.routing,
            routers=ROUTERS,
            namings=NAMINGS,
            score_bias="block_sparse_moe.e_score_correction_bias",
        )
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(self.norm("post_attention_layernorm"), experts),
        )

    def skipped_tensors(self) -> list[str]:
        return layers_after(self.num_hidden_layers, self.num_mtp_modules)
