"""Llama 2 and 3, and the many models that share their layers."""

from typing import ClassVar

from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.family import Family
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Switch


class Llama(Family, model_type="llama"):
    # Llama and Mistral differ only in the window, and merged models mix up their names.
    classes: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "MistralForCausalLM")
    fused_qkv: ClassVar[str | None] = None

    attention_bias: Switch = False
    mlp_bias: Switch = False

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        bias = self.attention_bias
        attention = Attention(
            **self.heads, rope=rope, qkv_bias=bias, output_bias=bias, fused_qkv=self.fused_qkv
        )
        mlp = Mlp(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            has_bias=self.mlp_bias,
        )
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(self.norm("post_attention_layernorm"), mlp),
        )
