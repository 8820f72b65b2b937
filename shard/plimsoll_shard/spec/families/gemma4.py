"""Gemma 4: its full-attention layers have larger heads, and its last layers may have no cache."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import UnsupportedError, bad_value
from plimsoll_shard.spec.decoder import DecoderLayer, Residual, Scalar, layer_scope
from plimsoll_shard.spec.families.gemma3 import RopeByLayerType
from plimsoll_shard.spec.family import ACTIVATIONS, FULL, SLIDING, ActivationName, Family, Heads
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.experts import Experts, Routing
from plimsoll_shard.spec.layers.mlp import FUSED, Mlp, Projections
from plimsoll_shard.spec.layers.parallel_experts import ParallelExperts
from plimsoll_shard.spec.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.rope_config import read_rope
from plimsoll_shard.spec.schema import Count, Number, Schema, Section, Switch, only
from plimsoll_shard.spec.wrapper import ANY_TENSOR_NAMES, Wrapper, add_wrapper, in_any_layout

_PATTERN = 6  # every sixth layer has full attention, unless `layer_types` says otherwise


class _LayerConfig(Schema):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Text(Family, model_type="gemma4_text"):
    classes = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    tensor_names = ANY_TENSOR_NAMES
    falls_back = True

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    attention_bias: Switch = False
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    tie_word_embeddings: Switch = True
    final_logit_softcapping: Number | Literal[0] = 0
    sliding_window: Count = 512
    layer_types: list[Any] | None = None
    max_position_embeddings: Count = 131_072
    rope_parameters: Section = {
        SLIDING: {"rope_theta": 10_000},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    }
    rope_scaling: Annotated[Section, only({})] = {}
    # "vision" lets the tokens of one image see each other, and changes nothing for text.
    use_bidirectional_attention: Annotated[Any, only("vision", False)] = False

    # Of the full-attention layers. transformers 5 saves the first two in `per_layer_config`.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, _LayerConfig] | None = None
    attention_k_eq_v: Switch = False

    num_kv_shared_layers: Count | Literal[0] = 0
    use_double_wide_mlp: Switch = False  # in those layers
    hidden_size_per_layer_input: Count | Literal[0] = 256
    vocab_size_per_layer_input: Count = 262_144

    enable_moe_block: Switch = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        norm, activation = self.norm, ACTIVATIONS[self.hidden_activation]
        attention = self._attention(index)
        widening = 2 if self.use_double_wide_mlp and attention.kv_source is not None else 1
        mlp = Mlp(
            hidden_size=self.hidden_size,
            intermediate_size=widening * self.intermediate_size,
            activation=activation,
        )
        blocks = [
            Residual(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            Residual(
                norm("pre_feedforward_layernorm"),
                self._with_experts(mlp) if self.enable_moe_block else mlp,
                norm("post_feedforward_layernorm"),
            ),
        ]
        if embedding := self.prologue():
            layer = PerLayerInput(embedding=embedding, index=index, activation=activation)
            blocks.append(Residual(None, layer, norm("post_per_layer_input_norm")))
        return *blocks[:-1], blocks[-1]._replace(scalar=Scalar("layer_scalar"))

    def prologue(self) -> PerLayerEmbedding | None:
        if not self.hidden_size_per_layer_input:
            return None
        return PerLayerEmbedding(
            vocab_size=self.vocab_size_per_layer_input,
            hidden_size=self.hidden_size,
            layers=self.num_hidden_layers,
            size=self.hidden_size_per_layer_input,
            epsilon=self.rms_norm_eps,
        )

    def vocabulary(self) -> Vocabulary:
        scale, softcap = self.hidden_size**0.5, self.final_logit_softcapping
        return replace(super().vocabulary(), embedding_scale=scale, logit_softcap=softcap)

    def rope(self, options: ModelOptions) -> tuple[Rope, int]:
        if options.rope_scaling or options.rope_factor:
            raise StartError("--rope-scaling and --rope-factor do not apply to Gemma 4's RoPE.")
        return self._rope(self.num_hidden_layers - 1), self.max_position_embeddings

    def skipped_tensors(self) -> list[str]:
        """Checkpoints have keys and values even for the layers that take another's."""
        layers = map(layer_scope, range(self._first_sharing_layer, self.num_hidden_layers))
        names = "k_proj", "v_proj", "k_norm"
        return in_any_layout(*(f"{scope}self_attn.{x}." for scope in layers for x in names))

    @property
    def _first_sharing_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _is_full(self, index: int) -> bool:
        if index == self.num_hidden_layers - 1:  # transformers insists on it
            return True
        if self.layer_types is None:
            return (index + 1) % _PATTERN == 0
        return self.layer_type("layer_types", index, (FULL, SLIDING)) == FULL

    def _heads(self, index: int) -> Heads:
        own = _LayerConfig()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(index, own)
        elif self._is_full(index):
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _LayerConfig(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        if own.model_extra:
            problem = "but only head_dim and num_key_value_heads may differ by layer"
            raise UnsupportedError(bad_value("per_layer_config", own.model_extra, problem))
        return self.model_copy(update=own.model_dump(exclude_none=True)).heads

    def _rope(self, index: int) -> Rope:
        by_type = RopeByLayerType.of(self.rope_parameters)
        section = by_type.full_attention if self._is_full(index) else by_type.sliding_attention
        config = {"max_position_embeddings": self.max_position_embeddings}
        return read_rope(self._heads(index)["head_size"], config, section, ModelOptions())[0]

    def _attention(self, index: int) -> Attention:
        heads, is_full = self._heads(index), self._is_full(index)
        size = heads["head_size"]
        return Attention(
            **heads,
            rope=self._rope(index),
            window=0 if is_full else self.sliding_window,
            scale=1,
            qk_norms=(self.norm("self_attn.q_norm", size), self.norm("self_attn.k_norm", size)),
            normalises_values=True,
            values_are_keys=is_full and self.attention_k_eq_v,
            kv_source=self._kv_source(index),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def _kv_source(self, index: int) -> int | None:
        """The last layer of the same type that has a cache."""
        if index < self._first_sharing_layer:
            return None
        alike = [
            x for x in range(self._first_sharing_layer) if self._is_full(x) == self._is_full(index)
        ]
        if not alike or self._heads(alike[-1]) != self._heads(index):
            problem = f"which leaves layer {index} no layer like itself to take keys from"
            raise StartError(bad_value("num_kv_shared_layers", self.num_kv_shared_layers, problem))
        return alike[-1]

    def _with_experts(self, mlp: Mlp) -> ParallelExperts:
        count, per_token, size = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not (count and per_token and size and per_token <= count):
            raise StartError(
                "config.json sets enable_moe_block, which needs moe_intermediate_size, num_experts "
                "and a top_k_experts that is no larger."
            )
        experts = Experts(
            hidden_size=self.hidden_size,
            intermediate_size=size,
            experts=count,
            routing=Routing(per_token, normalises=True),
            activation=mlp.activation,
            routers=("router.proj",),
            namings=(
                ("experts.{expert}", Projections()),
                ("experts", FUSED),
                ("moe.experts.{expert}", Projections()),
            ),
            expert_scales="router.per_expert_scale",
        )
        return ParallelExperts(
            mlp=mlp,
            mlp_post_norm=self.norm("post_feedforward_layernorm_1"),
            experts=experts,
            router_norm=replace(
                self.norm("router"), parameter="scale", gain=self.hidden_size**-0.5
            ),
            experts_norm=self.norm("pre_feedforward_layernorm_2"),
            experts_post_norm=self.norm("post_feedforward_layernorm_2"),
        )


class Gemma4UnifiedText(Gemma4Text, model_type="gemma4_unified_text"):
    classes = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")

    sliding_window: Count = 1024
    max_position_embeddings: Count = 262_144
    hidden_size_per_layer_input: Annotated[Count | Literal[0], only(0)] = 0


for _name, _architecture in ("gemma4", "Gemma4"), ("gemma4_unified", "Gemma4Unified"):
    add_wrapper(
        _name,
        Wrapper(
            f"{_architecture}ForConditionalGeneration",
            text_types=(f"{_name}_text",),
            towers=(
                "vision_tower",
                "vision_embedder",
                "embed_vision",
                "audio_tower",
                "embed_audio",
            ),
            is_tied=True,
        ),
    )
