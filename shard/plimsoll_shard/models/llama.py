"""The Llama decoder, written as it would be for one device."""

from torch import Tensor

from plimsoll_shard.models.parallel import Layers
from plimsoll_shard.ops.backend import Batch


class LlamaLayer:
    def __init__(self, layers: Layers, name: str) -> None:
        self.attention_norm = layers.norm(f"{name}.input_layernorm")
        self.qkv = layers.qkv(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.attention = layers.attention()
        self.attention_output = layers.attention_output(f"{name}.self_attn.o_proj")
        self.mlp_norm = layers.norm(f"{name}.post_attention_layernorm")
        self.gate_up = layers.gate_up(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
        self.down = layers.down(f"{name}.mlp.down_proj")

    def __call__(self, residual: Tensor, batch: Batch, cache: Tensor) -> None:
        qkv = self.qkv(self.attention_norm(residual))
        self.attention_output.add_to(residual, self.attention(qkv, batch, cache))
        self.down.add_to(residual, self.gate_up(self.mlp_norm(residual)))


class Llama:
    is_capturable = True

    def __init__(self, layers: Layers) -> None:
        self.rotary = layers.rotary()
        self.embedding, self.head = layers.vocabulary("model.embed_tokens", "lm_head")
        self.layers = [
            LlamaLayer(layers, f"model.layers.{index}") for index in range(layers.model.layers)
        ]
        self.norm = layers.norm("model.norm")

    def __call__(self, token_ids: Tensor, batch: Batch, caches: list[Tensor]) -> Tensor:
        residual = self.embedding.lookup(token_ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer(residual, batch, cache)
        return residual

    def logits(self, residual: Tensor, out: Tensor) -> None:
        self.head.project(self.norm(residual), out)
