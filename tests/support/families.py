"""A tiny model of each family."""

import math

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import VOCAB_SIZE, save_tiny

WINDOW = {"sliding_window": 40}
SWITCHED = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
TUNED_YARN = YARN | {"beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
GEMMA3 = WINDOW | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 9,
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
# transformers applies the second to a text model only, and the first to no Gemma 3.
SOFTCAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}


# No head count divides by 2, and no size is a multiple of a vector's.
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 27}
QWEN35_MOE = DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 31}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}
QWEN3_VL = {"head_dim": 16, "rope_parameters": MROPE}
GEMMA4 = WINDOW | {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 12,
    "global_head_dim": 24,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_EDGE = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [*2 * ["sliding_attention"], "full_attention", *GEMMA4["layer_types"]],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
GEMMA4_MOE = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 27,
}
MINISTRAL3 = {"text_type": "ministral3", "head_dim": 16, "max_position_embeddings": 256} | {
    "pad_token_id": 0,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
PHI4_MINI = {
    "pad_token_id": 0,
    "original_max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.5, 2.0],
        "long_factor": [2.0, 4.0, 8.0],
    },
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
GRANITE_MOE = GRANITE | {"num_local_experts": 5, "intermediate_size": 27}
GRANITE4 = GRANITE_MOE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 31,
    "mamba_n_heads": 8,
    "mamba_d_state": 10,
    "mamba_chunk_size": 32,
}
SIGMOID = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 27,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
NEMOTRON_H = {
    "hybrid_override_pattern": "M*-M",
    "head_dim": 10,
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "ssm_state_size": 10,
    "n_groups": 2,
    "chunk_size": 32,
    "time_step_limit": [0.5, 1.5],
    "rescale_prenorm_residual": False,
}
NEMOTRON3 = (NEMOTRON_H | SIGMOID) | {
    "hybrid_override_pattern": "ME*E",
    "time_step_limit": [0.0, math.inf],
    "moe_shared_expert_intermediate_size": 31,
    "moe_latent_size": 22,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
DEEPSEEK = SIGMOID | {
    "first_k_dense_replace": 1,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 30,
    "kv_lora_rank": 22,
    "qk_rope_head_dim": 12,
    "qk_nope_head_dim": 14,
    "v_head_dim": 18,
    "max_position_embeddings": 256,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}


def rope(settings):
    return {"rope_parameters": settings, "head_dim": 32, "max_position_embeddings": 256}


# A model's type, and its settings.
MODELS = {
    "linear": ("llama", rope(LINEAR)),
    "llama3": ("llama", rope(LLAMA3)),
    "yarn": ("llama", rope(YARN)),
    "tuned yarn": ("llama", rope(TUNED_YARN)),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", SWITCHED),
    "qwen2, switched off": ("qwen2", SWITCHED | {"use_sliding_window": False}),
    "qwen3": ("qwen3", SWITCHED | {"head_dim": 20, "attention_bias": True}),
    "mixtral": ("mixtral", WINDOW),
    "mixtral, fused": ("mixtral", {"save_original_format": False}),
    "qwen3_moe": ("qwen3_moe", SWITCHED | {"num_hidden_layers": 4, "decoder_sparse_step": 2}),
    "qwen3_moe, fused": (
        "qwen3_moe",
        {"save_original_format": False, "mlp_only_layers": [1], "norm_topk_prob": True},
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3, capped": ("gemma3_text", GEMMA3 | SOFTCAPS | {"attention_bias": True}),
    "gemma3, with images": ("gemma3", GEMMA3 | SOFTCAPS),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "rope_theta": 500.0}),
    "smollm3, long": (
        "smollm3",
        rope(YARN)
        | WINDOW
        | {"use_sliding_window": True, "no_rope_layers": [0, 1], "mlp_bias": True},
    ),
    "qwen3_5": ("qwen3_5", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN35_MOE | {"save_original_format": False}),
    "qwen3_next": ("qwen3_next", QWEN35_MOE | {"mlp_only_layers": [1], "attention_bias": True}),
    "qwen3_vl": ("qwen3_vl", QWEN3_VL),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN3_VL | EXPERTS),
    "gemma4, edge": ("gemma4", GEMMA4_EDGE),
    "gemma4, experts": ("gemma4", GEMMA4_MOE),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | {"attention_k_eq_v": True}),
    "gpt_oss": (
        "gpt_oss",
        WINDOW | rope(YARN) | {"num_local_experts": 6, "intermediate_size": 72, "head_dim": 12},
    ),
    "mistral3": ("mistral3", {"sliding_window": None, "head_dim": 16}),
    "ministral": (
        "ministral",
        WINDOW | {"head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "ministral3": ("mistral3", MINISTRAL3),
    "phi3": ("phi3", WINDOW | {"pad_token_id": 0}),
    "phi4_mini": ("phi3", PHI4_MINI),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE_MOE),
    "granite4": ("granitemoehybrid", GRANITE4),
    "granite4, dense": (
        "granitemoehybrid",
        GRANITE4
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON_H),
    "nemotron3": ("nemotron_h", NEMOTRON3),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 7, "conv_bias": True}),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "kimi_k25": ("kimi_k25", DEEPSEEK | {"n_group": 1, "topk_group": 1}),
    "glm4_moe": (
        "glm4_moe",
        SIGMOID | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK | {"rope_interleave": False, "q_lora_rank": None}),
    "minimax_m2": (
        "minimax_m2",
        {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 20, "rotary_dim": 8}
        | {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 27},
    ),
}


# Published checkpoints have these too, and transformers does not save them.
UNUSED_TENSORS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), ("mtp.fc.weight",)),
    "nemotron3": ["mtp.layers.0.eh_proj.weight"],
    **dict.fromkeys(("deepseek_v3", "glm4_moe"), ("model.layers.2.eh_proj.weight",)),
    "gemma4, edge": [
        f"model.language_model.layers.{layer}.self_attn.{name}.weight"
        for layer in (3, 4)
        for name in ("k_proj", "v_proj", "k_norm")
    ],
}
# Each family, and each set of layers that it can have. The other models vary a setting or a name.
DISTINCT = [
    *("mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gemma3", "smollm3"),
    *list(MODELS)[list(MODELS).index("qwen3_5") :],
]
HYBRIDS = ["qwen3_5_moe", "granite4", "nemotron3", "lfm2"]


def save_family(folder, name, **changes):
    """Save one of MODELS, with the tensor names and layouts of the published checkpoints."""
    model_type, settings = MODELS[name]
    save_tiny(folder, model_type, **settings | changes)
    file = folder / "model.safetensors"
    tensors = load_file(file)
    if model_type == "kimi_k25":  # transformers applies a renaming that is meant for the tower
        tensors = {k.replace("model.blocks.", "model.layers."): v for k, v in tensors.items()}
    if model_type == "qwen3_vl_moe":
        tensors |= {k: v.mT.contiguous() for k, v in tensors.items() if ".experts." in k}
    tensors |= {each: torch.ones(3) for each in UNUSED_TENSORS.get(name, ())}
    save_file(tensors, file, {"format": "pt"})
    return folder
