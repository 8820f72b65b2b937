"""Gemma 3: five sliding-window layers to each full one, and four norms in every layer."""

from dataclasses import replace
from math import ceil
from typing import Any, Literal, Self

from plimsoll_shard.spec.config_file import UnsupportedError, bad_value
from plimsoll_shard.spec.decoder import DecoderLayer, Residual
from plimsoll_shard.spec.family import ACTIVATIONS, ActivationName
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.mixins import WithWindows
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.rope_config import read_rope
from plimsoll_shard.spec.schema import Count, Number, Schema, Section, Switch
from plimsoll_shard.spec.wrapper import ANY_TENSOR_NAMES, Wrapper, add_wrapper


class RopeByLayerType(Schema):
    full_attention: Section = {}
    sliding_attention: Section = {}

    @classmethod
    def of(cls, rope_parameters: Section) -> Self:
        by_type = cls.read(rope_parameters)
        if by_type.model_extra:
            problem = "not one object for each layer type"
            raise UnsupportedError(bad_value("rope_parameters", rope_parameters, problem))
        return by_type


class Gemma3Text(WithWindows, model_type="gemma3_text"):
    classes = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    tensor_names = ANY_TENSOR_NAMES
    overflows_float16 = True
    falls_back = True

    vocab_size: Count = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    query_pre_attn_scalar: Number = 256
    attention_bias: Switch = False
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    tie_word_embeddings: Switch = True
    final_logit_softcapping: Number | Literal[0] = 0
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    max_position_embeddings: Count = 131_072
    rope_theta: Number = 1e6
    rope_local_base_freq: Number = 10_000
    # Left over from Gemma 2. transformers ignores them, so they have fields only to be accepted.
    attn_logit_softcapping: Any = None
    hidden_act: Any = None

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        window = self.window(index, (index + 1) % self.sliding_window_pattern != 0)
        attention = Attention(
            **self.heads,
            rope=self._local_rope() if window else rope,
            window=window,
            scale=self.query_pre_attn_scalar**-0.5,
            qk_norms=self.qk_norms(),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        mlp = Mlp(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            activation=ACTIVATIONS[self.hidden_activation],
        )
        norm = self.norm
        return (
            Residual(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            Residual(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        )

    def norm(self, name: str, size: int | None = None) -> RmsNorm:
        """Gemma's RMS norm multiplies by 1 + weight."""
        return replace(super().norm(name, size), offset=1)

    def vocabulary(self) -> Vocabulary:
        scale, softcap = self.hidden_size**0.5, self.final_logit_softcapping
        return replace(super().vocabulary(), embedding_scale=scale, logit_softcap=softcap)

    def rope(self, options: ModelOptions) -> tuple[Rope, int]:
        """The global (full-attention) layers' RoPE, and the longest context.

        `rope_scaling` and the flags do not apply to the local (sliding-window) layers.
        """
        section = RopeByLayerType.of(self.rope_parameters).full_attention | self.rope_scaling
        if section.get("rope_type", section.get("type")) == "linear":
            # Its context already includes its own factor, which the flags would replace.
            own, positions = self._read_rope(self.rope_theta, section, ModelOptions())
            section = {"original_max_position_embeddings": ceil(positions / own.factor)} | section
        return self._read_rope(self.rope_theta, section, options)

    def _local_rope(self) -> Rope:
        section = RopeByLayerType.of(self.rope_parameters).sliding_attention
        return self._read_rope(self.rope_local_base_freq, section, ModelOptions())[0]

    def _read_rope(self, theta: float, section: Section, options: ModelOptions) -> tuple[Rope, int]:
        config = {"rope_theta": theta, "max_position_embeddings": self.max_position_embeddings}
        return read_rope(self.head_size, config, section, options)


add_wrapper(
    "gemma3",
    Wrapper(
        "Gemma3ForConditionalGeneration",
        text_types=("gemma3_text",),
        towers=("vision_tower", "multi_modal_projector"),
        is_tied=True,
        overrides={"final_logit_softcapping": 0},  # transformers' wrapper does not cap the logits
    ),
)
