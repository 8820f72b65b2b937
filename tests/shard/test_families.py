"""Each family against transformers, and what becomes of that without its distinguishing feature."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.rope import Rope
from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.oracle import Oracle
from tests.support.quantized import save_copy
from tests.support.ranks import check_logprobs

WINDOW = {"sliding_window": 40}
SWITCHED = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
TUNED_YARN = YARN | {"beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}


def rope(settings):
    return {"rope_parameters": settings, "head_dim": 32, "max_position_embeddings": 256}


# A model's type, and its settings.
MODELS = {
    "linear": ("llama", rope({"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0})),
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
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(name):
        model_type, settings = MODELS[name]
        folder = save_tiny(tmp_path_factory.mktemp("family"), model_type, **settings)
        return folder, Oracle(folder)

    return saved


@pytest.mark.parametrize(("shards", "kernels"), [(1, "reference"), (1, "auto"), (2, "auto")])
@pytest.mark.parametrize("name", MODELS)
def test_every_family(saved, name, shards, kernels):
    check_logprobs(*saved(name), shards=shards, kernels=kernels)


def _mixture(**changes):
    return lambda model: {"mixture": replace(model.mixture, **changes)}


def _scaling(**changes):
    return lambda model: {"rope": replace(model.rope, scaling=model.rope.scaling | changes)}


@pytest.mark.parametrize(
    ("name", "take_out"),
    [
        *((name, lambda model: {"rope": Rope(500)}) for name in ("linear", "llama3", "yarn")),
        ("yarn", _scaling(attention_factor=1)),
        ("tuned yarn", _scaling(truncate=True)),
        ("mistral", lambda model: {"windows": (0, 0)}),
        ("mistral", lambda model: {"windows": (41, 41)}),
        ("qwen2", lambda model: {"windows": (40, 40)}),
        ("qwen2, switched off", lambda model: {"windows": (0, 40)}),
        ("mixtral", _mixture(per_token=1)),
        ("mixtral", _mixture(normalises=False)),
        ("qwen3_moe", _mixture(normalises=True)),
    ],
)
def test_a_family_fails_without_its_setting(saved, name, take_out):
    folder, oracle = saved(name)
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(folder, oracle, changes=take_out(read_spec(folder)))


@pytest.mark.parametrize(
    ("name", "trait", "endings"),
    [
        ("qwen2", "qkv_bias", (".bias",)),
        ("qwen3", "head_norms", ("q_norm.weight", "k_norm.weight")),
        ("qwen3_moe", "head_norms", ("q_norm.weight", "k_norm.weight")),
    ],
)
def test_a_family_fails_without_its_tensors(saved, tmp_path, name, trait, endings):
    folder, oracle = saved(name)
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(endings)}
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(save_copy(folder, tmp_path / "less", kept), oracle, changes={trait: False})


def test_both_layouts_of_experts_are_among_those_tested(saved):
    for name, tensor in {
        "mixtral": "0.block_sparse_moe.experts.0.w1.weight",
        "mixtral, fused": "0.mlp.experts.gate_up_proj",
        "qwen3_moe": "1.mlp.experts.0.gate_proj.weight",
        "qwen3_moe, fused": "0.mlp.experts.gate_up_proj",
    }.items():
        assert f"model.layers.{tensor}" in load_file(saved(name)[0] / "model.safetensors")


def test_baichuan_is_llama_with_one_tensor_for_three(tmp_path):
    llama = save_tiny(tmp_path / "llama", "llama", num_key_value_heads=9)
    oracle, tensors = Oracle(llama), load_file(llama / "model.safetensors")

    def as_baichuan(order):
        folder = save_copy(llama, tmp_path / order, tensors)
        for name in "model.layers.0.self_attn", "model.layers.1.self_attn":
            parts = [f"{name}.{letter}_proj.weight" for letter in order]
            fused = {f"{name}.W_pack.weight": torch.cat([tensors[part] for part in parts])}
            edit_tensors(folder, dict.fromkeys(parts) | fused)
        keys = {"model_type": "baichuan", "architectures": ["BaiChuanForCausalLM"]}
        edit_json(folder / "config.json", **keys, num_key_value_heads=..., rope_parameters=...)
        return folder

    folder = as_baichuan("qkv")
    for shards in 1, 2:
        check_logprobs(folder, oracle, shards=shards)
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(as_baichuan("kqv"), oracle)


@pytest.mark.parametrize(("name", "kind"), [("linear", None), ("yarn", "yarn")])
def test_the_flags_stretch_a_model_that_was_saved_without_scaling(saved, tmp_path, name, kind):
    scaled, oracle = saved(name)
    folder = save_copy(scaled, tmp_path / "plain", load_file(scaled / "model.safetensors"))
    plain = {"rope_parameters": {"rope_theta": 500}, "max_position_embeddings": 64}
    edit_json(folder / "config.json", **plain)
    options = ModelOptions(rope_scaling=kind, rope_factor=4)
    assert read_spec(folder, options).max_positions == 256
    check_logprobs(folder, oracle, options=options)
