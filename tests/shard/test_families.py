"""Each family against transformers, and what becomes of that without its distinguishing feature."""

import logging
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.experts import Experts
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.rope import Rope
from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.families import MODELS, save_family
from tests.support.oracle import Oracle
from tests.support.quantized import save_copy
from tests.support.ranks import change_layers, check_logprobs


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(name):
        folder = save_family(tmp_path_factory.mktemp("family"), name)
        return folder, Oracle(folder, attn_implementation="eager")  # the one that can cap scores

    return saved


@pytest.mark.parametrize(("shards", "kernels"), [(1, "reference"), (1, "auto"), (2, "auto")])
@pytest.mark.parametrize("name", MODELS)
def test_every_family(saved, name, shards, kernels):
    check_logprobs(*saved(name), shards=shards, kernels=kernels)


def setting(kind, **changes):
    return kind, lambda layer: replace(layer, **changes)


def routing(**changes):
    return Experts, lambda layer: replace(layer, routing=replace(layer.routing, **changes))


def scaling(**changes):
    return Attention, lambda layer: replace(
        layer, rope=layer.rope and replace(layer.rope, **changes)
    )


def one_more_in_window(layer):
    return replace(layer, window=layer.window and layer.window + 1)


@pytest.mark.parametrize(
    ("name", "take_out"),
    [
        *((name, scaling(kind="default", gain=1)) for name in ("linear", "llama3", "yarn")),
        ("yarn", scaling(gain=1)),
        ("tuned yarn", scaling(truncates=True)),
        ("mistral", setting(Attention, window=0)),
        ("mistral", (Attention, one_more_in_window)),
        ("qwen2", setting(Attention, window=40)),
        ("qwen2, switched off", setting(Attention, window=40)),
        ("mixtral", routing(per_token=1)),
        ("mixtral", routing(normalises=False)),
        ("qwen3_moe", routing(normalises=True)),
        ("gemma3", setting(Attention, window=0)),
        ("gemma3", setting(Attention, window=40)),
        ("gemma3", (Attention, one_more_in_window)),
        ("gemma3", setting(Attention, scale=None)),
        ("gemma3", scaling(theta=500)),
        ("gemma3", scaling(kind="default")),
        ("gemma3", setting(RmsNorm, offset=0)),
        ("gemma3", setting(Mlp, activation="silu")),
        ("gemma3", setting(Vocabulary, embedding_scale=1)),
        ("gemma3, capped", setting(Vocabulary, logit_softcap=0)),
        ("gemma3, capped", setting(Attention, softcap=1)),
        ("gemma3, with images", setting(Vocabulary, logit_softcap=3)),
        ("smollm3", setting(Attention, rope=Rope(8, 500))),
        ("smollm3", setting(Attention, rope=None)),
        ("smollm3, long", setting(Attention, window=0)),
        ("smollm3, long", scaling(kind="default", gain=1)),
    ],
)
def test_a_family_fails_without_its_setting(saved, name, take_out):
    folder, oracle = saved(name)
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(folder, oracle, changes=change_layers(read_spec(folder), *take_out))


def without_tensors(folder, copy, *endings):
    tensors = load_file(folder / "model.safetensors")
    return save_copy(folder, copy, {k: v for k, v in tensors.items() if not k.endswith(endings)})


QK_NORMS = {"qk_norms": None}, ("q_norm.weight", "k_norm.weight")


@pytest.mark.parametrize(
    ("name", "attention", "endings"),
    [
        ("qwen2", {"qkv_bias": False}, (".bias",)),
        *((name, *QK_NORMS) for name in ("qwen3", "qwen3_moe", "gemma3")),
    ],
)
def test_a_family_fails_without_its_tensors(saved, tmp_path, name, attention, endings):
    folder, oracle = saved(name)
    changes = change_layers(read_spec(folder), *setting(Attention, **attention))
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(
            without_tensors(folder, tmp_path / "less", *endings), oracle, changes=changes
        )


def test_gemma_3_fails_without_the_norms_after_its_layers(saved, tmp_path):
    folder, oracle = saved("gemma3")
    endings = "post_attention_layernorm.weight", "post_feedforward_layernorm.weight"
    changes = change_layers(read_spec(folder), RmsNorm, lambda x: None if "post" in x.name else x)
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(
            without_tensors(folder, tmp_path / "less", *endings), oracle, changes=changes
        )


@pytest.mark.parametrize(
    ("wrapper", "decoder", "head"),
    [
        ("", "language_model.model.", "language_model.lm_head"),
        ("model.", "model.language_model.", "lm_head"),
    ],
)
def test_both_published_layouts_of_gemma_3_with_images(
    saved, tmp_path, caplog, wrapper, decoder, head
):
    source, oracle = saved("gemma3, with images")
    tensors = {
        wrapper + name.removeprefix("model."): tensor
        for name, tensor in oracle.model.state_dict().items()
        if name.startswith(("model.vision_tower.", "model.multi_modal_projector."))
    }
    tensors |= {decoder + k: v for k, v in oracle.model.get_decoder().state_dict().items()}
    with caplog.at_level(logging.INFO):
        check_logprobs(save_copy(source, tmp_path / "tied", tensors), oracle)
    assert f"{wrapper}vision_tower., {wrapper}multi_modal_projector. is not loaded" in caplog.text

    tensors[f"{head}.weight"] = tensors[f"{decoder}embed_tokens.weight"].flip(0)
    folder = save_copy(source, tmp_path / "untied", tensors)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    check_logprobs(folder, Oracle(folder))


def test_gemma_3_as_transformers_4_saved_it(saved, tmp_path):
    source, oracle = saved("gemma3")
    folder = shutil.copytree(source, tmp_path / "model")
    old = {"rope_theta": 500.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 3}
    old["rope_scaling"] = {"rope_type": "linear", "factor": 4.0}
    edit_json(folder / "config.json", rope_parameters=..., layer_types=..., **old)
    check_logprobs(folder, oracle)


def test_an_activation_that_the_family_lacks_runs_through_transformers(tmp_path, caplog):
    save_tiny(tmp_path, "smollm3", hidden_act="mish")
    check_logprobs(tmp_path, Oracle(tmp_path))
    assert 'hidden_act to "mish"' in caplog.text
    with pytest.raises(StartError, match='hidden_act to "mish"'):
        read_spec(tmp_path, ModelOptions(quantize="int8"))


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
