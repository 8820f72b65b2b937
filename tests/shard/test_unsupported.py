"""A checkpoint that asks for more than is implemented is refused, and harmless extras are not."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.oracle import Oracle
from tests.support.ranks import check_logprobs, run_on_ranks

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
}
DUAL_CHUNK = {"dual_chunk_attention_config": {"chunk_size": 1024, "local_size": 128}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def read(tmp_path):
    def read(model_type, options=None, **keys):
        (tmp_path / "config.json").write_text(json.dumps(SIZES | keys | {"model_type": model_type}))
        return read_spec(tmp_path, options)

    return read


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        *((name, DUAL_CHUNK) for name in ("qwen2", "qwen3", "qwen3_moe", "qwen2_moe")),
        # vLLM's classes for these types read them.
        ("llama", {"logit_scale": 0.5}),
        ("mistral", {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 64}}),
        ("qwen2", {"qk_norm": True}),
        ("qwen3_moe", {"shared_expert_intermediate_size": 32}),
        ("gemma", {"partial_rotary_factor": 0.5}),
        # transformers reads these for any model.
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 16}}}),
        ("llama", {"attention_chunk_size": 128}),
        ("phi", {"sliding_window": 128}),
        ("llama", {"transformers_weights": "tuned.safetensors"}),
        ("phi", {"configuration_files": ["config.4.0.0.json"]}),
        # These belong to other models.
        ("llama", {"no_rope_layers": [1, 0]}),
        ("llama", {"alibi": True}),
        ("llama", {"query_pre_attn_scalar": 9}),
        ("mistral", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"logit_scale": 0.5}),
        ("smollm3", {"final_logit_softcapping": 30.0}),
        ("phi3", {"final_logit_softcapping": 30.0}),
    ],
)
def test_a_key_that_changes_the_output_and_is_not_read_is_named(read, model_type, keys):
    read(model_type)
    with pytest.raises(StartError, match=f"config.json sets {next(iter(keys))} to "):
        read(model_type, **keys)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"full_attention": {"rope_theta": 1e6}}, "rope_parameters"),
        ({"factor": 4.0}, "factor"),
        ({"rope_dim": 8}, "rope_dim"),
        (YARN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        (YARN | {"extrapolation_factor": 0.5}, "extrapolation_factor"),
    ],
)
def test_a_rotary_setting_that_is_not_read_is_named(read, settings, key):
    with pytest.raises(StartError, match=f"sets {key} to "):
        read("llama", rope_parameters=settings)


def test_yarns_attn_factor_multiplies_its_gain(read):
    """DeepSeek-R1-0528-Qwen3-8B's value, which is the inverse of the gain at a factor of 4."""
    spec = read("qwen3", rope_scaling=YARN | {"attn_factor": 0.8782488562869419})
    assert spec.layers[0][0].layer.rope.gain == pytest.approx(1)


def test_an_original_context_at_the_top_level_wins_as_in_transformers(tmp_path):
    save_tiny(tmp_path, "llama", rope_parameters=dict(YARN), max_position_embeddings=256)
    edit_json(tmp_path / "config.json", original_max_position_embeddings=16)
    check_logprobs(tmp_path, Oracle(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {"is_llama_config": True, "unsloth_version": "2025.1", "pretraining_tp": 2}),
        ("llama", {"logit_scale": 1.0, "alibi": False, "dual_chunk_attention_config": None}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "modeling.LlamaForCausalLM"}}),
        ("llama", {"architectures": ["LLaMAForCausalLM"]}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"]}),
        ("mistral", {"architectures": ["LlamaForCausalLM"]}),
        ("qwen2", {"use_mrope": False, "quantization_config": {}}),
        ("qwen3_moe", {"use_qk_norm": True, "shared_expert_intermediate_size": 0}),
        ("olmo", {"architectures": ["OLMoForCausalLM"], "clip_qkv": 8.0}),
        ("granite", {"logits_scaling": 8.0, "residual_multiplier": 0.22}),
        ("phi", {"partial_rotary_factor": 0.5, "sliding_window": 4096, "trained_by": "us"}),
        ("gemma3_text", {"architectures": ["Gemma3ForConditionalGeneration"]}),
    ],
)
def test_a_key_that_is_harmless_or_read_refuses_nothing(read, model_type, keys):
    assert read(model_type, **keys).model_type == model_type


@pytest.mark.parametrize("options", [None, ModelOptions(trusts_remote_code=True)])
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "HarbourForCausalLM"),
        ("llama", "LlamaForCausalLMEagle3"),
        ("llama", "LlamaForSequenceClassification"),
        ("qwen2", "Qwen2ForRewardModel"),
        ("qwen3", "Qwen3Model"),
        ("phi", "HarbourForCausalLM"),
        ("gemma2", "Gemma2Model"),
    ],
)
def test_another_class_does_not_run_as_the_stock_model(read, model_type, name, options):
    with pytest.raises(StartError, match=f"only as .*ForCausalLM. {name} may compute"):
        read(model_type, options, architectures=[name])


def test_a_byte_order_mark_changes_nothing_for_the_fallback(read, tmp_path):
    plain, file = read("phi"), tmp_path / "config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    assert read_spec(tmp_path) == plain


MLX = {"group_size": 64, "bits": 4}


@pytest.mark.parametrize("model_type", ["llama", "gemma3"])
@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"compression_config": {"quant_method": "quark"}}, '"quark"'),
        ({"compression_config": {"sparsity_config": {"format": "bitmask"}}}, '"bitmask"'),
        ({"quantization": MLX}, "MLX"),
        ({"quantization": MLX, "quantization_config": MLX}, "MLX"),
        ({"quantization_config": {"quant_algo": "NVFP4_AWQ"}}, '"NVFP4_AWQ"'),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, '"hqq"'),
        ({"torch_dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
    ],
)
def test_every_mark_of_quantization_is_seen(read, model_type, keys, complaint):
    with pytest.raises(StartError, match=complaint):
        read(model_type, **keys)


@pytest.mark.parametrize(
    ("tensor", "complaint"), [("qweight", "--quantize gptq"), ("weight_scale", "are quantized")]
)
def test_quantized_tensors_without_any_mark_are_named(tmp_path, tensor, complaint):
    name = f"model.layers.0.mlp.up_proj.{tensor}"
    edit_tensors(save_tiny(tmp_path, "llama"), {name: torch.ones(1)})
    with pytest.raises(StartError, match=complaint):
        run_on_ranks(tmp_path, [])
    # Before the download, only the index can tell.
    (tmp_path / "model.safetensors").unlink()
    index = {"weight_map": {name: "model-00001-of-00001.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartError, match=complaint):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "shards", "kernels"), [("llama", 2, "reference"), ("gemma", 1, "auto")]
)
def test_a_model_that_overflows_its_type_fails_warmup(tmp_path, model_type, shards, kernels):
    """Its weights fit in float16, and its gate times its up projection does not.

    The CPU kernels keep a family's activations in float32. The reference ones do as a GPU's do.
    """
    tensors = load_file(save_tiny(tmp_path, model_type, head_dim=16) / "model.safetensors")
    names = [f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up")]
    edit_tensors(tmp_path, {name: 1000 * tensors[name] for name in names})
    with pytest.raises(AssertionError, match=r"not finite in float16.*Use --dtype bfloat16"):
        run_on_ranks(tmp_path, [], shards, dtype="float16", kernels=kernels)
    run_on_ranks(tmp_path, [], dtype="bfloat16", kernels=kernels)


def test_weights_that_hold_nan_fail_warmup(tmp_path):
    edit_tensors(save_tiny(tmp_path, "llama"), {"model.norm.weight": torch.full((72,), math.nan)})
    with pytest.raises(AssertionError, match=r"not finite in float32.*weights probably hold NaN"):
        run_on_ranks(tmp_path, [])
