"""Mistral: Llama, with a sliding window."""

from typing import ClassVar, Literal

from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.mixins import WithWindows
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Schema, Section
from plimsoll_shard.spec.wrapper import Wrapper, add_wrapper


class Mistral(WithWindows, model_type="mistral"):
    classes: ClassVar[tuple[str, ...]] = (
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "LlamaForCausalLM",
    )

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


class Ministral(Mistral, model_type="ministral"):
    """transformers' name for a Mistral whose `layer_types` give only some layers the window."""

    falls_back = True


class _QueryScaling(Schema):
    llama_4_scaling_beta: Number | Literal[0] = 0
    original_max_position_embeddings: Count | None = None


class Ministral3(Mistral, model_type="ministral3"):
    """Past the original context, its queries grow with the logarithm of the position."""

    classes = ("Ministral3ForCausalLM",)
    falls_back = True

    head_dim: Count | None = 128
    rms_norm_eps: Number = 1e-5
    max_position_embeddings: Count = 262_144
    sliding_window: Count | None = None
    rope_parameters: Section = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    }

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        scaling = _QueryScaling.read(super().rope_section())
        beta, period = scaling.llama_4_scaling_beta, scaling.original_max_position_embeddings
        attention = Attention(
            **self.heads,
            rope=rope,
            window=self.window(index),
            query_scaling=(beta, period or self.max_position_embeddings) if beta else None,
        )
        first, mlp = super().layer(index, rope)
        return first._replace(layer=attention), mlp

    def rope_section(self) -> Section:
        return super().rope_section() | {"llama_4_scaling_beta": 0}


add_wrapper(
    "mistral3",
    Wrapper(
        "Mistral3ForConditionalGeneration",
        text_types=("mistral", "ministral", "ministral3"),
        towers=("vision_tower", "multi_modal_projector"),
    ),
)
