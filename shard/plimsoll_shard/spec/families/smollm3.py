"""SmolLM3: Llama, with no position embedding (NoPE) in every fourth layer."""

from typing import Literal

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import bad_value
from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.family import ACTIVATIONS, ActivationName
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.mixins import WithWindows
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Switch


class SmolLm3(WithWindows, model_type="smollm3"):
    classes = ("SmolLM3ForCausalLM",)
    falls_back = True

    vocab_size: Count = 128_256
    hidden_size: Count = 2048
    intermediate_size: Count = 11_008
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    hidden_act: ActivationName = "silu"
    attention_bias: Switch = False
    mlp_bias: Switch = False
    tie_word_embeddings: Switch = True
    max_position_embeddings: Count = 32_768
    rope_theta: Number = 2e6
    use_sliding_window: Switch = False  # for the layers without RoPE
    no_rope_layer_interval: Count | Literal[0] = 4
    no_rope_layers: list[Switch] | None = None  # despite its name, 1 for a layer with RoPE

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        has_rope = self._has_rope(index)
        attention = Attention(
            **self.heads,
            rope=rope if has_rope else None,
            window=self.window(index, self.use_sliding_window and not has_rope),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        mlp = Mlp(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            activation=ACTIVATIONS[self.hidden_act],
            has_bias=self.mlp_bias,
        )
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(self.norm("post_attention_layernorm"), mlp),
        )

    def _has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            interval = self.no_rope_layer_interval
            return not interval or (index + 1) % interval != 0
        if index >= len(self.no_rope_layers):
            listed = list(map(int, self.no_rope_layers))
            raise StartError(bad_value("no_rope_layers", listed, "not 0 or 1 for each layer"))
        return self.no_rope_layers[index]
