"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, Field, model_validator

from plimsoll_shard.spec.decoder import DecoderLayer, Residual, TensorNames
from plimsoll_shard.spec.family import ACTIVATIONS, ActivationName
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.layers.experts import Experts
from plimsoll_shard.spec.layers.mlp import UNGATED, Mlp
from plimsoll_shard.spec.layers.recurrent import Mamba2
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.mixins import (
    ATTENTION_TYPES,
    MAMBA_TYPES,
    Taps,
    WithMamba,
    WithSigmoidRouting,
    require_groups,
)
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.schema import Count, Number, Switch, only

_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class NemotronH(WithMamba, WithSigmoidRouting, model_type="nemotron_h"):
    classes = ("NemotronHForCausalLM",)
    tensor_names = (TensorNames("backbone"), TensorNames())
    final_norm = "norm_f"

    layers_block_type: list[Any]
    layer_types: Any = None  # transformers 5's other name for it
    intermediate_size: Count = 21_504
    mlp_hidden_act: ActivationName = "relu2"
    mlp_bias: Annotated[Switch, only(False)] = False
    rms_norm_eps: Number = Field(1e-5, validation_alias="layer_norm_epsilon")

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = Field(
        128, validation_alias=AliasChoices("head_dim", "attention_head_dim")
    )
    max_position_embeddings: Count = 4096

    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    ssm_state_size: Count = 128
    n_groups: Count = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    conv_kernel: Taps = Field(4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel"))
    use_conv_bias: Switch = Field(
        True, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias")
    )
    use_bias: Switch = False
    mamba_hidden_act: Annotated[str, only("silu", "swish")] = "silu"

    n_routed_experts: Count | None = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _list_the_layers(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The list of layers, or the older string with a letter for each, gives their number."""
        types = values.get("layers_block_type") or values.get("layer_types")
        if not types:
            pattern = values.get("hybrid_override_pattern") or "ME*-"
            types = [_PATTERN.get(letter, letter) for letter in str(pattern)]
        count = len(types) if isinstance(types, list) else 1
        return values | {"layers_block_type": types, "num_hidden_layers": count}

    def layer(self, index: int, rope: Rope) -> DecoderLayer:
        known = (*MAMBA_TYPES, *ATTENTION_TYPES, "mlp", "moe")
        layer_type = self.layer_type("layers_block_type", index, known)
        mixer: LayerSpec
        if layer_type in MAMBA_TYPES:
            mixer = self._mamba()
        elif layer_type in ATTENTION_TYPES:
            mixer = Attention(**self.heads, rope=None, name="mixer")
        elif layer_type == "mlp":
            mixer = self._mlp("mixer", self.intermediate_size)
        else:
            mixer = self._experts()
        return (Residual(self.norm("norm"), mixer),)

    def vocabulary(self) -> Vocabulary:
        return replace(super().vocabulary(), name="embeddings")

    def skipped_tensors(self) -> list[str]:
        return ["mtp."]

    def _mamba(self) -> Mamba2:
        require_groups("n_groups", self.n_groups, self.mamba_num_heads)
        return Mamba2(
            name="mixer",
            hidden_size=self.hidden_size,
            key_heads=self.n_groups,
            value_heads=self.mamba_num_heads,
            key_size=self.ssm_state_size,
            value_size=self.mamba_head_dim,
            taps=self.conv_kernel,
            epsilon=self.rms_norm_eps,
            has_bias=self.use_bias,
            has_convolution_bias=self.use_conv_bias,
            step_limits=self.time_step_limit,
        )

    def _mlp(self, name: str, size: int) -> Mlp:
        return Mlp(
            hidden_size=self.hidden_size,
            intermediate_size=size,
            activation=ACTIVATIONS[self.mlp_hidden_act],
            name=name,
            projections=UNGATED,
        )

    def _experts(self) -> Experts:
        return Experts(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            experts=self.experts,
            routing=self.routing,
            activation=ACTIVATIONS[self.mlp_hidden_act],
            routers=("mixer.gate",),
            namings=(("mixer.experts.{expert}", UNGATED), ("mixer.experts", UNGATED)),
            score_bias="mixer.gate.e_score_correction_bias",
            shared=self._mlp("mixer.shared_experts", self.moe_shared_expert_intermediate_size),
            latent_size=self.moe_latent_size or 0,
            latent_names=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
        )
