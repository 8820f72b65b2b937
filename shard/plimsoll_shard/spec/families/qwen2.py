"""Qwen2 and Qwen2.5: Llama, with biases, and an optional window on the upper layers."""

from typing import Any, Literal

from pydantic import model_validator

from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.mixins import WithWindows
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Switch


class Qwen2(WithWindows, model_type="qwen2"):
    classes = ("Qwen2ForCausalLM",)

    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32_768
    use_sliding_window: Switch = False
    sliding_window: Count | None = 4096
    max_window_layers: Count | Literal[0] = 28  # despite its name, the first layer with a window

    @model_validator(mode="before")
    @classmethod
    def _ignore_unused_window(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Most files describe a window and turn it off."""
        unused = {"sliding_window": None, "max_window_layers": 0}
        return values if values.get("use_sliding_window") else values | unused

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        window = self.window(index, index >= self.max_window_layers)
        attention = Attention(**self.heads, rope=rope, window=window, qkv_bias=True)
        mlp = Mlp(hidden_size=self.hidden_size, intermediate_size=self.intermediate_size)
        return (
            Residual(self.norm("input_layernorm"), attention),
            Residual(self.norm("post_attention_layernorm"), mlp),
        )


class MiMo(Qwen2, model_type="mimo"):
    """Xiaomi's MiMo-7B is Qwen2 with a multi-token prediction head."""

    classes = ("MiMoForCausalLM",)

    def skipped_tensors(self) -> list[str]:
        return ["model.mtp_layers."]
