"""Phi-3 and Phi-4: Llama, with fused projections, and in some sizes partial RoPE or LongRoPE."""

from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.family import ACTIVATIONS, ActivationName
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import FUSED, Mlp
from plimsoll_shard.spec.mixins import WithPartialRope, WithWindows
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Section


class Phi3(WithWindows, WithPartialRope, model_type="phi3"):
    classes = ("Phi3ForCausalLM",)
    falls_back = True

    hidden_act: ActivationName = "silu"
    rms_norm_eps: Number = 1e-5
    max_position_embeddings: Count = 4096

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        attention = Attention(
            **self.heads, rope=rope, window=self.window(index), fused_qkv="qkv_proj"
        )
        mlp = Mlp(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            activation=ACTIVATIONS[self.hidden_act],
            projections=FUSED,
        )
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(self.norm("post_attention_layernorm"), mlp),
        )

    def rope_section(self) -> Section:
        section = super().rope_section()
        # The first checkpoints had two other names for it.
        if section.get("rope_type", section.get("type")) not in ("longrope", "su", "yarn"):
            return section
        return {"original_max_position_embeddings": 4096} | section | {"rope_type": "longrope"}
