"""Each family against transformers, and what becomes of that without its distinguishing feature."""

import logging
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import MIB
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.experts import Experts
from plimsoll_shard.spec.layers.latent_attention import LatentAttention
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.layers.per_layer_embedding import PerLayerInput
from plimsoll_shard.spec.layers.recurrent import Mamba2
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.rope import Rope
from tests.support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors, save_tiny
from tests.support.families import DISTINCT, MODELS, save_family
from tests.support.local_shard import request
from tests.support.oracle import Oracle, random_prompt
from tests.support.quantized import save_copy
from tests.support.ranks import (
    change_layers,
    check_logprobs,
    check_sequence,
    run_on_ranks,
    start_ranks,
)


@pytest.mark.parametrize("name", MODELS)
def test_the_definitions(family, name):
    check_logprobs(*family(name), kernels="reference")


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        pytest.param(name, shards, marks=[pytest.mark.soak] * (shards == 2 and name in DISTINCT))
        for name in MODELS
        for shards in ((1, 2, 3) if name in DISTINCT else (1, 2))
    ],
)
def test_chunked_decoded_cached_and_preempted(family, name, shards):
    folder, oracle = family(name)
    prompts = [random_prompt(length, VOCAB_SIZE) for length in (1, 33, 150)]
    # On several shards the preempted sequence is swapped, and otherwise it is recomputed.
    swap_bytes = 16 * MIB if shards > 1 else 0
    with start_ranks(folder, shards, context=192, swap_bytes=swap_bytes) as ranks:
        sequences = ranks.run([request(each, 4, prompt_logprobs=True) for each in prompts])
        (later,) = ranks.add([request([*prompts[2][:140], 5, 6], 12)])
        ranks.run_until(lambda: len(later.output) == 5)
        ranks.scheduler.pause(later.request.id)
        sequences += [later, *ranks.add([request(prompts[1][::-1], 2)])]
        ranks.run_until(lambda: sequences[-1].finish)
        ranks.scheduler.resume(later.request.id)
        ranks.run([])
        stats = ranks.scheduler.stats()
    assert (later.cached_tokens, stats.preemptions) == (128, 1)
    assert bool(stats.swapped_out_pages) == bool(swap_bytes) != bool(stats.recomputed_tokens)
    for sequence in sequences:
        check_sequence(sequence, oracle)


@pytest.mark.parametrize("name", DISTINCT)
def test_in_bfloat16_it_errs_no_more_than_transformers(family, name):
    folder, oracle = family(name)
    narrow = Oracle(folder, torch.bfloat16, attn_implementation="eager")
    prompts = [random_prompt(150, VOCAB_SIZE, seed) for seed in range(3)]
    requests = [request(each, 1, prompt_logprobs=True) for each in prompts]
    sequences = run_on_ranks(folder, requests, dtype="bfloat16", context=160)
    ours = torch.tensor([each.prompt_logprobs.logprobs for each in sequences])
    exact, theirs = (torch.tensor([*map(x.logprobs_of, prompts)]) for x in (oracle, narrow))
    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()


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


def from_the_first_layer(layer):
    """Of the two layers with a window and a cache, it should be the second."""
    return replace(layer, kv_source=0) if layer.kv_source == 1 else layer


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
        ("qwen3_5", scaling(size=24)),
        ("qwen3_5", setting(RmsNorm, offset=0)),
        ("qwen3_vl_moe", routing(normalises=False)),
        ("gemma4, edge", (Attention, from_the_first_layer)),
        ("gemma4, edge", setting(PerLayerInput, index=0)),
        ("gemma4, edge", setting(Attention, normalises_values=False)),
        ("gemma4, edge", scaling(proportion=1)),
        ("gemma4, experts", setting(RmsNorm, gain=1)),
        ("gemma4_unified", setting(Attention, scale=None)),
        ("gpt_oss", setting(Attention, window=0)),
        ("gpt_oss", setting(Attention, window=40)),
        ("gpt_oss", setting(Experts, activation="silu")),
        ("mistral3", setting(Attention, window=40)),
        ("ministral", setting(Attention, window=40)),
        ("ministral3", setting(Attention, query_scaling=None)),
        ("phi3", setting(Attention, window=0)),
        ("phi4_mini", scaling(kind="default")),
        ("phi4_mini", scaling(gain=1)),
        ("granite", setting(Attention, scale=None)),
        ("granite", setting(Vocabulary, embedding_scale=1)),
        ("granite", setting(Vocabulary, logit_scale=1)),
        ("granitemoe", routing(normalises=False)),
        ("granite4", setting(Attention, rope=Rope(8, 10_000))),
        ("granite4, dense", setting(Attention, rope=None)),
        ("nemotron_h", setting(Mamba2, step_limits=(0, 1e9))),
        ("nemotron_h", setting(Mlp, activation="relu")),
        ("nemotron3", routing(scale=1)),
        ("lfm2_moe", routing(scoring="softmax")),
        ("deepseek_v3", routing(groups=1, top_groups=1)),
        ("deepseek_v3", setting(LatentAttention, is_rope_interleaved=False)),
        ("deepseek_v3", setting(LatentAttention, scale=26**-0.5)),
        ("kimi_k25", routing(normalises=False)),
        ("glm4_moe", scaling(size=20)),
        ("glm4_moe_lite", setting(LatentAttention, is_rope_interleaved=True)),
        ("minimax_m2", scaling(size=20)),
    ],
)
def test_a_family_fails_without_its_setting(family, name, take_out):
    folder, oracle = family(name)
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
def test_a_family_fails_without_its_tensors(family, tmp_path, name, attention, endings):
    folder, oracle = family(name)
    changes = change_layers(read_spec(folder), *setting(Attention, **attention))
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(
            without_tensors(folder, tmp_path / "less", *endings), oracle, changes=changes
        )


@pytest.mark.parametrize(
    ("name", "ending", "neutral"),
    [
        ("qwen3_5", "A_log", 50),  # the state forgets everything at once
        ("qwen3_5", "in_proj_b.weight", 0),
        ("qwen3_5_moe", "shared_expert.down_proj.weight", 0),
        ("qwen3_next", "shared_expert_gate.weight", 0),
        ("qwen3_next", "in_proj_ba.weight", 0),
        ("qwen3_vl", "k_norm.weight", 1),
        ("gemma4, edge", "embed_tokens_per_layer.weight", 0),
        ("gemma4, edge", "per_layer_model_projection.weight", 0),
        ("gemma4, edge", "layer_scalar", 1),
        ("gemma4, experts", "per_expert_scale", 1),
        ("gpt_oss", "sinks", -50),
        ("gpt_oss", "router.bias", 0),
        ("gpt_oss", "gate_up_proj_bias", 0),
        ("gpt_oss", "down_proj_bias", 0),
        ("granite4", "A_log", 50),
        ("granite4", "mamba.D", 0),
        ("granite4", "conv1d.bias", 0),
        ("nemotron3", "fc2_latent_proj.weight", 0),
        ("lfm2", "conv.conv.bias", 0),
        ("lfm2_moe", "expert_bias", 0),
        *((x, "e_score_correction_bias", 0) for x in ("deepseek_v3", "glm4_moe", "minimax_m2")),
        ("minimax_m2", "k_norm.weight", 1),
    ],
)
def test_a_family_fails_with_a_tensor_that_does_nothing(family, tmp_path, name, ending, neutral):
    folder, oracle = family(name)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {k: v.fill_(neutral) for k, v in tensors.items() if k.endswith(ending)}
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(save_copy(folder, tmp_path / "less", tensors), oracle)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_gated_attention_fails_without_its_gate(family, tmp_path, name):
    folder, oracle = family(name)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {
        k: v.unflatten(0, (9, 2, -1))[:, 0].flatten(0, 1)
        for k, v in tensors.items()
        if ".q_proj." in k
    }
    changes = change_layers(read_spec(folder), *setting(Attention, has_output_gate=False))
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(save_copy(folder, tmp_path / "less", tensors), oracle, changes=changes)


def test_granite_fails_without_its_residual_multiplier(family):
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(*family("granite"), changes={"residual_multiplier": 1})


def test_a_longer_context_turns_on_longrope_for_all_positions(tmp_path):
    folder = save_family(tmp_path, "phi4_mini", original_max_position_embeddings=64)
    assert read_spec(folder, ModelOptions(context=64)).max_positions == 64
    options = ModelOptions(context=65)
    assert read_spec(folder, options).max_positions == 2048
    # transformers takes the long factors for a whole sequence that is past the original context.
    check_logprobs(folder, Oracle(folder), lengths=(70, 150), options=options)


def test_phi_3_as_it_was_first_published(family, tmp_path):
    shutil.copy(family("phi3")[0] / "config.json", tmp_path)
    scaling = {"type": "su", "short_factor": [1] * 4, "long_factor": [9] * 4}
    old = {"rope_parameters": ..., "original_max_position_embeddings": ..., "rope_scaling": scaling}
    edit_json(tmp_path / "config.json", max_position_embeddings=131_072, **old)
    assert read_spec(tmp_path).max_positions == 4096


def test_mimo_is_qwen2_with_a_prediction_head(family, tmp_path):
    source, oracle = family("qwen2")
    folder = shutil.copytree(source, tmp_path / "model")
    edit_json(folder / "config.json", model_type="mimo", architectures=["MiMoForCausalLM"])
    edit_tensors(folder, {"model.mtp_layers.0.input_proj.weight": torch.ones(3)})
    check_logprobs(folder, oracle)


def test_gemma_3_fails_without_the_norms_after_its_layers(family, tmp_path):
    folder, oracle = family("gemma3")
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
    family, tmp_path, caplog, wrapper, decoder, head
):
    source, oracle = family("gemma3, with images")
    tensors = {
        wrapper + name.removeprefix("model."): tensor
        for name, tensor in oracle.model.state_dict().items()
        if name.startswith(("model.vision_tower.", "model.multi_modal_projector."))
    }
    tensors |= {decoder + k: v for k, v in oracle.model.get_decoder().state_dict().items()}
    with caplog.at_level(logging.INFO):
        check_logprobs(save_copy(source, tmp_path / "tied", tensors), oracle)
    assert f"tensors: {wrapper}vision_tower.*, {wrapper}multi_modal_projector.*." in caplog.text

    tensors[f"{head}.weight"] = tensors[f"{decoder}embed_tokens.weight"].flip(0)
    folder = save_copy(source, tmp_path / "untied", tensors)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    check_logprobs(folder, Oracle(folder))


def test_gemma_3_as_transformers_4_saved_it(family, tmp_path):
    source, oracle = family("gemma3")
    folder = shutil.copytree(source, tmp_path / "model")
    old = {"rope_theta": 500.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 3}
    old["rope_scaling"] = {"rope_type": "linear", "factor": 4.0}
    edit_json(folder / "config.json", rope_parameters=..., layer_types=..., **old)
    check_logprobs(folder, oracle)


def test_an_activation_that_the_family_lacks_runs_through_transformers(tmp_path, caplog):
    save_tiny(tmp_path, "smollm3", hidden_act="mish")
    check_logprobs(tmp_path, Oracle(tmp_path))
    assert 'hidden_act to "mish"' in caplog.text
    assert read_spec(tmp_path, ModelOptions(quantize="int8")).quantization.is_at_load
    with pytest.raises(StartError, match='hidden_act to "mish"'):
        read_spec(tmp_path, ModelOptions(rope_factor=2))


def test_both_layouts_of_experts_are_among_those_tested(family):
    for name, tensor in {
        "mixtral": "0.block_sparse_moe.experts.0.w1.weight",
        "mixtral, fused": "0.mlp.experts.gate_up_proj",
        "qwen3_moe": "1.mlp.experts.0.gate_proj.weight",
        "qwen3_moe, fused": "0.mlp.experts.gate_up_proj",
    }.items():
        assert f"model.layers.{tensor}" in load_file(family(name)[0] / "model.safetensors")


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
def test_the_flags_stretch_a_model_that_was_saved_without_scaling(family, tmp_path, name, kind):
    scaled, oracle = family(name)
    folder = save_copy(scaled, tmp_path / "plain", load_file(scaled / "model.safetensors"))
    plain = {"rope_parameters": {"rope_theta": 500}, "max_position_embeddings": 64}
    edit_json(folder / "config.json", **plain)
    options = ModelOptions(rope_scaling=kind, rope_factor=4)
    assert read_spec(folder, options).max_positions == 256
    check_logprobs(folder, oracle, options=options)
