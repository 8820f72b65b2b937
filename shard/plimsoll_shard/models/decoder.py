"""The decoder that all the families share, written as it would be for one device."""

from torch import Tensor

from plimsoll_shard.kernels.backend import Batch
from plimsoll_shard.models.parallel import Layers


class _Mlp:
    def __init__(self, layers: Layers, name: str) -> None:
        self.gate_up = layers.gate_up(f"{name}.gate_proj", f"{name}.up_proj")
        self.down = layers.down(f"{name}.down_proj")

    def add_to(self, residual: Tensor, activations: Tensor, is_crowded: bool) -> None:
        self.down.add_to(residual, self.gate_up(activations))


class _Layer:
    def __init__(self, layers: Layers, index: int) -> None:
        model, name = layers.model, f"model.layers.{index}"
        self.attention_norm = layers.norm(f"{name}.input_layernorm")
        self.qkv = layers.qkv(f"{name}.self_attn")
        self.attention = layers.attention(f"{name}.self_attn", model.windows[index])
        self.attention_output = layers.attention_output(f"{name}.self_attn.o_proj")
        self.mlp_norm = layers.norm(f"{name}.post_attention_layernorm")
        self.mlp = (
            layers.experts(name, model.mixture)
            if model.mixture and index in model.mixture.layers
            else _Mlp(layers, f"{name}.mlp")
        )

    def __call__(self, residual: Tensor, batch: Batch, cache: Tensor) -> None:
        qkv = self.qkv(self.attention_norm(residual))
        self.attention_output.add_to(residual, self.attention(qkv, batch, cache))
        self.mlp.add_to(residual, self.mlp_norm(residual), batch.crowds_experts)


class Decoder:
    is_capturable = True

    def __init__(self, layers: Layers) -> None:
        self.rotary = layers.rotary()
        self.embedding, self.head = layers.vocabulary("model.embed_tokens", "lm_head")
        self.layers = [_Layer(layers, index) for index in range(layers.model.layers)]
        self.run_layers = layers.record(self._run_layers)
        self.norm = layers.norm("model.norm")

    def __call__(self, token_ids: Tensor, batch: Batch, caches: list[Tensor]) -> Tensor:
        residual = self.embedding.lookup(token_ids)
        self.run_layers(residual, batch, caches)
        return residual

    def logits(self, residual: Tensor, out: Tensor) -> None:
        self.head.project(self.norm(residual), out)

    def _run_layers(self, residual: Tensor, batch: Batch, caches: list[Tensor]) -> None:
        """This may only call the back end's operations, which are replayed without it."""
        for layer, cache in zip(self.layers, caches, strict=True):
            layer(residual, batch, cache)
