"""Mixtral: Mistral, with a mixture of experts in every layer."""

from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.experts import Experts, Routing, usual_namings
from plimsoll_shard.spec.layers.mlp import NUMBERED
from plimsoll_shard.spec.mixins import WithExperts, WithWindows
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number

# transformers 5 can also save it with the other models' names.
ROUTERS = "block_sparse_moe.gate", "mlp.gate"
NAMINGS = usual_namings("block_sparse_moe", "mlp", first=NUMBERED)


class Mixtral(WithWindows, WithExperts, model_type="mixtral"):
    classes = ("MixtralForCausalLM",)

    num_key_value_heads: Count | None = 8
    num_experts_per_tok: Count = 2
    rms_norm_eps: Number = 1e-5
    max_position_embeddings: Count = 131_072
    rope_theta: Number = 1e6

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        attention = Attention(**self.heads, rope=rope, window=self.window(index))
        experts = Experts(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            experts=self.experts,
            routing=Routing(self.num_experts_per_tok, normalises=True),
            routers=ROUTERS,
            namings=NAMINGS,
        )
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(self.norm("post_attention_layernorm"), experts),
        )
