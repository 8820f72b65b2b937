"""The models that the check serves: each kind of cache and layer, at a published model's sizes.

All but the whole ones have just enough layers to have each kind once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from plimsoll_launcher.gpu_check.scale import Scale

# The tokenizer's first tokens.
END_TOKEN = "<|end|>"
IMAGE_TOKENS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"


@dataclass(frozen=True)
class Model:
    config: Mapping[str, Any]
    # One of `formats.FORMATS`, if the checkpoint is quantized.
    format: str | None = None
    # The value of all vectors whose names end so, where the usual one would hide mistakes.
    vectors: Mapping[str, float] = field(default_factory=dict)

    def changed(self, **keys: Any) -> "Model":
        return replace(self, config={**self.config, **keys})


def llama(scale: Scale, layers: int = 0, quantized: str | None = None) -> Model:
    sizes = {
        "hidden_size": scale.hidden_size,
        "intermediate_size": scale.intermediate_size,
        "num_hidden_layers": layers or scale.compared_layers,
        "num_attention_heads": scale.query_heads,
        "num_key_value_heads": scale.kv_heads,
        "rope_theta": 500_000.0,
    }
    return Model(_shared(scale, "llama") | sizes, quantized)


def qwen3_moe(scale: Scale, layers: int = 0, quantized: str | None = "fp8") -> Model:
    """Qwen3-30B-A3B in FP8. In 16 bits its 48 layers would take 57 GiB of disk."""
    sizes = _attention(2048, 32, 4, 128) | {"num_experts": 128, "num_experts_per_tok": 8}
    sizes |= {"moe_intermediate_size": 768, "intermediate_size": 6144, "norm_topk_prob": True}
    sizes |= {"num_hidden_layers": layers or scale.compared_layers}
    return Model(_config(scale, "qwen3_moe", sizes), quantized)


def unrouted_experts(scale: Scale, quantized: str | None = None) -> Model:
    """Each token takes every expert, since any rounding tips a random router's close choices."""
    model = qwen3_moe(scale, quantized=quantized)
    return model.changed(num_experts=model.config["num_experts_per_tok"])


def gpt_oss(scale: Scale) -> Model:
    """gpt-oss-20b: a sliding window, attention sinks, and experts in MXFP4."""
    sizes = _attention(2880, 64, 8, 64) | _layers("sliding_attention", "full_attention")
    sizes |= {"sliding_window": 128, "intermediate_size": 2880}
    sizes |= {"num_local_experts": 32, "num_experts_per_tok": 4}
    return Model(_config(scale, "gpt_oss", sizes), "mxfp4")


def deepseek_v3(scale: Scale) -> Model:
    """Its latent attention, with 16 of its 256 experts."""
    sizes: dict[str, Any] = {"hidden_size": 7168, "intermediate_size": 18432}
    sizes |= {"num_attention_heads": 128, "num_key_value_heads": 128}
    sizes |= {"q_lora_rank": 1536, "kv_lora_rank": 512}
    sizes |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    sizes |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "moe_intermediate_size": 2048}
    sizes |= {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 2, "topk_group": 1}
    return Model(_config(scale, "deepseek_v3", sizes))


def gemma4(scale: Scale) -> Model:
    """Gemma 4 26B's heads, and a last layer that reads another's cache, as in its edge models."""
    sizes = _attention(2816, 16, 8, 256) | {"global_head_dim": 512, "intermediate_size": 2112}
    sizes |= _layers("sliding_attention", "full_attention", "full_attention")
    sizes |= {"sliding_window": 1024, "num_kv_shared_layers": 1, "hidden_size_per_layer_input": 0}
    # Its attention has no scale, so large queries would magnify rounding.
    return Model(_config(scale, "gemma4_text", sizes), vectors={"q_norm.weight": 1 / 16})


def qwen3_5(scale: Scale) -> Model:
    """Qwen3.5-27B: a gated delta net, and images with multi-axis positions."""
    text = _attention(5120, 24, 4, 256) | _layers("linear_attention", "full_attention")
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "intermediate_size": 17408}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text["rope_parameters"] = rope | _resized(scale, {"mrope_section": [11, 11, 10]})
    tower = {"depth": scale.compared_layers, "hidden_size": 1152, "intermediate_size": 4304}
    tower |= {"num_heads": 16, "out_hidden_size": 5120, "num_position_embeddings": 2304}
    keys = "vision_start_token_id", "image_token_id", "vision_end_token_id"
    config: dict[str, Any] = {key: index for index, key in enumerate(keys, 1)}
    config |= {"model_type": "qwen3_5", "dtype": "bfloat16", "tie_word_embeddings": False}
    config |= {"text_config": _config(scale, "qwen3_5_text", text)}
    # The weights of these norms are added to 1.
    vectors = dict.fromkeys(("q_norm.weight", "k_norm.weight", "language_model.norm.weight"), 0.0)
    return Model(config | {"vision_config": _resized(scale, tower)}, vectors=vectors)


def nemotron3(scale: Scale) -> Model:
    """Nemotron 3 Nano 30B-A3B: Mamba-2, with 32 of its 128 experts, which have no gate."""
    sizes = _attention(2688, 32, 2, 128) | {"hybrid_override_pattern": "ME*", "n_groups": 8}
    sizes |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128}
    sizes |= {"n_routed_experts": 32, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    sizes |= {"moe_shared_expert_intermediate_size": 3712, "num_hidden_layers": 3}
    return Model(_config(scale, "nemotron_h", sizes))


def olmoe(scale: Scale) -> Model:
    """OLMoE-1B-7B, which has no family and so runs through transformers."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16}
    sizes |= {"num_experts": 64, "num_experts_per_tok": 8, "intermediate_size": 1024}
    return Model(_config(scale, "olmoe", sizes | {"num_hidden_layers": scale.compared_layers}))


def _attention(hidden_size: int, query_heads: int, kv_heads: int, head_size: int) -> dict[str, Any]:
    heads = {"num_attention_heads": query_heads, "num_key_value_heads": kv_heads}
    return heads | {"hidden_size": hidden_size, "head_dim": head_size}


def _layers(*kinds: str) -> dict[str, Any]:
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


def _config(scale: Scale, model_type: str, sizes: Mapping[str, Any]) -> dict[str, Any]:
    return _shared(scale, model_type) | _resized(scale, sizes)


def _resized(scale: Scale, sizes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: scale.config_sizes.get(key, value) for key, value in sizes.items()}


def _shared(scale: Scale, model_type: str) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": scale.vocab_size,
        "max_position_embeddings": scale.context,
        "tie_word_embeddings": False,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    }
