"""Qwen3-MoE: Qwen3, with a mixture of experts in some or all layers."""

from typing import Annotated, Any

from pydantic import PlainValidator

from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.families.qwen3 import Qwen3
from plimsoll_shard.spec.family import WithExperts
from plimsoll_shard.spec.layers.experts import Experts, SoftmaxRouting
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Switch


class Qwen3Moe(Qwen3, WithExperts, model_type="qwen3_moe"):
    classes = ("Qwen3MoeForCausalLM",)

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    # As in transformers, a window applies to every layer, whatever the file says.
    max_window_layers: Annotated[int, PlainValidator(lambda _: 0)] = 0
    moe_intermediate_size: Count
    num_experts_per_tok: Count = 8
    norm_topk_prob: Switch = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Any] = []

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        attention, mlp = super().layer(index, rope)
        experts = Experts(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            experts=self.experts,
            routing=SoftmaxRouting(self.num_experts_per_tok, self.norm_topk_prob),
        )
        is_dense = (index + 1) % self.decoder_sparse_step or index in self.mlp_only_layers
        return attention, mlp if is_dense else Residual(mlp.norm, experts)
