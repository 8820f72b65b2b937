"""Mistral: Llama, with a sliding window."""

from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.family import WithWindows
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count


class Mistral(WithWindows, model_type="mistral"):
    classes = ("MistralForCausalLM", "MinistralForCausalLM", "LlamaForCausalLM")

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        attention = Attention(**self.heads, rope=rope, window=self.window(index))
        mlp = Mlp(hidden_size=self.hidden_size, intermediate_size=self.intermediate_size)
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(self.norm("post_attention_layernorm"), mlp),
        )
