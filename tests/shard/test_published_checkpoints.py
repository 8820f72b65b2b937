"""The tensor names, unused tensors and quantized formats that each family is published in."""

import logging
import re
import shutil
from functools import partial

import pytest
import torch
from transformers import AutoConfig

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.fallback import FallbackSpec
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.partition import Rank
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.families import DISTINCT, UNUSED_TENSORS, save_family
from tests.support.formats import FORMATS, fp8, mxfp4, save_packed
from tests.support.oracle import Oracle
from tests.support.quantized import read_tensors, save_copy
from tests.support.ranks import check_logprobs

WRAPPED = "model.language_model.layers.N."
# The names that set each family apart, as its makers' index files and vLLM's loaders have them. The
# first item is the prefix of the others. N is any number.
NAMES = {
    "qwen3_5": [
        f"{WRAPPED}linear_attn.",
        *(f"in_proj_{each}.weight" for each in ("qkv", "z", "a", "b")),
        *("conv1d.weight", "A_log", "dt_bias", "norm.weight", "out_proj.weight"),
    ],
    "qwen3_5_moe": [
        f"{WRAPPED}mlp.",
        *("experts.gate_up_proj", "shared_expert.up_proj.weight", "shared_expert_gate.weight"),
    ],
    "qwen3_next": [
        "model.layers.N.",
        *("linear_attn.in_proj_qkvz.weight", "linear_attn.in_proj_ba.weight"),
        "mlp.experts.N.gate_proj.weight",
    ],
    "qwen3_vl": [WRAPPED, "self_attn.q_norm.weight"],
    "qwen3_vl_moe": [WRAPPED, "mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    "gemma4, edge": [
        "model.language_model.",
        *("embed_tokens_per_layer.weight", "per_layer_model_projection.weight"),
        *("layers.N.per_layer_input_gate.weight", "layers.N.layer_scalar"),
    ],
    "gemma4, experts": [
        WRAPPED,
        *("experts.gate_up_proj", "router.proj.weight", "router.scale", "router.per_expert_scale"),
    ],
    "gpt_oss": [
        "model.layers.N.",
        *("self_attn.sinks", "mlp.router.bias", "mlp.experts.gate_up_proj_bias"),
    ],
    "mistral3": ["language_model.model.layers.N.", "self_attn.q_proj.weight"],
    "phi3": ["model.layers.N.", "self_attn.qkv_proj.weight", "mlp.gate_up_proj.weight"],
    "granite4": [
        "model.layers.N.",
        *("block_sparse_moe.input_linear.weight", "block_sparse_moe.router.layer.weight"),
        *("shared_mlp.output_linear.weight", "mamba.in_proj.weight", "mamba.conv1d.bias"),
    ],
    "nemotron3": [
        "backbone.",
        *("embeddings.weight", "norm_f.weight", "layers.N.mixer.experts.N.up_proj.weight"),
        *("layers.N.mixer.fc1_latent_proj.weight", "layers.N.mixer.gate.e_score_correction_bias"),
    ],
    "lfm2_moe": [
        "model.",
        *("embedding_norm.weight", "layers.N.conv.conv.weight"),
        *("layers.N.feed_forward.experts.N.w1.weight", "layers.N.feed_forward.expert_bias"),
    ],
    "deepseek_v3": [
        "model.layers.N.",
        *("self_attn.kv_a_proj_with_mqa.weight", "mlp.experts.N.up_proj.weight"),
        *("mlp.gate.e_score_correction_bias", "mlp.shared_experts.up_proj.weight"),
    ],
    "kimi_k25": ["language_model.model.layers.N.", "self_attn.kv_b_proj.weight"],
    "glm4_moe": ["model.layers.N.", "self_attn.q_proj.bias", "mlp.experts.N.up_proj.weight"],
    "minimax_m2": [
        "model.layers.N.block_sparse_moe.",
        *("gate.weight", "e_score_correction_bias", "experts.N.w3.weight"),
    ],
}


@pytest.mark.parametrize("name", NAMES)
def test_the_tiny_checkpoints_have_the_published_names(family, name):
    prefix, *names = NAMES[name]
    found = {re.sub(r"\.\d+\.", ".N.", each) for each in read_tensors(family(name)[0])}
    assert {prefix + each for each in names} <= found


@pytest.mark.parametrize("name", UNUSED_TENSORS)
def test_the_log_names_the_tensors_that_are_skipped(family, caplog, name):
    with caplog.at_level(logging.INFO):
        check_logprobs(*family(name), lengths=[5])
    listed = re.search("does not use these tensors: (.*)", caplog.text)[1]
    assert UNUSED_TENSORS[name][0].startswith(tuple(re.findall(r"([\w.]+)\*", listed)))
    assert ("model.visual.*" in listed) == name.startswith("qwen3_5")


def test_a_layer_past_the_prediction_heads_is_not_skipped(family, tmp_path):
    source, oracle = family("deepseek_v3")
    folder = save_copy(source, tmp_path / "model", read_tensors(source))
    edit_tensors(folder, {"model.layers.3.eh_proj.weight": torch.ones(3)})
    with pytest.raises(StartError, match=r"holds model\.layers\.3\.eh_proj"):
        check_logprobs(folder, oracle)


@pytest.mark.parametrize("name", DISTINCT)
def test_plan_counts_the_parameters_of_the_text_model(family, name):
    folder, oracle = family(name)
    model = oracle.model
    tensors = [*model.get_decoder().state_dict(keep_vars=True).values(), model.lm_head.weight]
    theirs = sum(each.numel() for each in set(tensors))
    assert read_spec(folder).weight_bytes(Rank(), "float32") == pytest.approx(4 * theirs, rel=1e-3)


def test_a_latent_cache_holds_one_vector_for_each_token_on_any_number_of_shards(tmp_path):
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    for shards in 1, 8:
        layout = read_spec(tmp_path).page_layouts(shards, "bfloat16")[-1]
        assert layout.page_bytes * layout.groups[0].pages_per_block == 32 * 61 * (512 + 64) * 2


def test_layers_that_share_a_cache_take_no_pages(family):
    (layout,) = read_spec(family("gemma4, edge")[0]).page_layouts(1, "float32")
    assert len(layout.layers) == 3


@pytest.mark.parametrize(
    ("name", "quantized"),
    [
        ("qwen3_5", "fp8 by channel"),
        ("qwen3_next", "fp8 by block"),
        ("deepseek_v3", "fp8 by block"),
        ("nemotron3", "int8 by channel"),
        ("minimax_m2", "fp8 by block"),
        ("phi3", "fp8 by tensor"),
    ],
)
def test_fused_and_interleaved_matrices_can_be_quantized(family, tmp_path, name, quantized):
    settings, packers = FORMATS[quantized]
    packers = {r"mtp|eh_proj|visual|in_proj_[ab]\.": None} | packers
    folder = save_packed(family(name)[0], tmp_path / "packed", settings, packers, tmp_path / "twin")
    check_logprobs(folder, Oracle(tmp_path / "twin"), shards=2)


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_reordered_rows_can_be_quantized_at_load(family, tmp_path, name, monkeypatch):
    monkeypatch.setattr("plimsoll_shard.weights.rounding.PIECE_ELEMENTS", 500)  # several pieces
    source, tensors = family(name)[0], read_tensors(family(name)[0])
    is_kept = re.compile(r"visual|eh_proj|kv_b_proj|in_proj_[ab]\.").search
    rounded = {k: fp8(v, 1, 0)[1] for k, v in tensors.items() if "_proj" in k and not is_kept(k)}
    oracle = Oracle(save_copy(source, tmp_path / "twin", tensors | rounded))
    check_logprobs(source, oracle, options=ModelOptions(quantize="fp8"))


def pack_transposed_experts(source, tmp_path, settings, packer, transposes_codes):
    """The float experts are [experts, inputs, outputs], and packers take the other order."""
    is_stack = re.compile(r"experts\.\w+_proj(_scale_inv)?$").search

    def transpose(folder, copy):
        tensors = read_tensors(folder)
        return save_copy(
            folder, tmp_path / copy, {k: v.mT if is_stack(k) else v for k, v in tensors.items()}
        )

    packers = {"experts": packer, "": None}
    upright = transpose(source, "upright")
    folder = save_packed(upright, tmp_path / "packed", settings, packers, tmp_path / "rounded")
    oracle = Oracle(transpose(tmp_path / "rounded", "twin"))
    return transpose(folder, "published") if transposes_codes else folder, oracle


@pytest.mark.parametrize("shards", [1, 3])
def test_gpt_oss_in_mxfp4(tmp_path, shards):
    source = save_family(tmp_path / "source", "gpt_oss", hidden_size=96, intermediate_size=64)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    packer = partial(mxfp4, in_blocks=True)
    folder, oracle = pack_transposed_experts(source, tmp_path, settings, packer, False)
    assert read_tensors(folder)["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (
        6,
        128,
        3,
        16,
    )
    check_logprobs(folder, oracle, shards=shards)


def test_qwen3_vl_in_fp8_has_transposed_codes_and_scales(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_vl_moe")
    settings = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    packer = partial(fp8, rows=16, columns=32, suffix="_scale_inv")
    folder, oracle = pack_transposed_experts(source, tmp_path, settings, packer, True)
    assert read_tensors(folder)[
        f"{WRAPPED}mlp.experts.gate_up_proj_scale_inv".replace("N", "0")
    ].shape == (7, 3, 4)
    check_logprobs(folder, oracle, shards=2)


def test_qwen3_vl_as_transformers_saves_it_is_not_transposed(family, tmp_path):
    source, oracle = family("qwen3_vl_moe")
    tensors = {k: v.mT if ".experts." in k else v for k, v in read_tensors(source).items()}
    check_logprobs(save_copy(source, tmp_path / "model", tensors), oracle)


@pytest.mark.parametrize("model_type", ["gpt_oss", "minimax_m2", "qwen3_5_moe"])
def test_families_that_are_published_without_a_dtype_run_in_bfloat16(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert "dtype" not in (tmp_path / "config.json").read_text()
    assert read_spec(tmp_path).dtype == "bfloat16"


def test_a_llama_4_without_chunked_layers_takes_the_fallback(tmp_path):
    layers = {"num_hidden_layers": 2, "moe_layers": [], "layer_types": 2 * ["full_attention"]}
    AutoConfig.for_model("llama4_text", attn_temperature_tuning=False, **layers).save_pretrained(
        tmp_path
    )
    assert isinstance(read_spec(tmp_path), FallbackSpec)


def test_a_wrapper_of_one_family_ignores_the_type_in_text_config(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "gemma3", "text_config": {"model_type": "gemma3"}}'
    )
    assert len(read_spec(tmp_path).layers) == 26


def test_a_wrapper_keeps_the_null_that_turns_off_a_window(tmp_path):
    AutoConfig.for_model("mistral3").save_pretrained(tmp_path)
    (layout,) = read_spec(tmp_path).page_layouts(1, "bfloat16")
    assert [group.window for group in layout.groups] == [0]


@pytest.mark.parametrize(
    ("model_type", "mechanism"),
    [
        ("deepseek_v32", "sparse attention over the tokens that an indexer picks"),
        ("glm_moe_dsa", "sparse attention over the tokens that an indexer picks"),
        ("deepseek_v4", "hyper-connections"),
        ("llama4", "chunked local attention"),
    ],
)
def test_a_missing_mechanism_is_named(tmp_path, model_type, mechanism):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(StartError, match=f"needs .*{mechanism}.* does not implement"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("qwen3_next", {"linear_num_key_heads": 4}, "does not divide the layer's 6 heads"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "for each layer"),
        ("qwen3_next", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim to 1"),
        ("qwen3_next", {"rope_parameters": {"partial_rotary_factor": 0.3}}, "an even part"),
        ("deepseek_v3", {"n_group": 5}, "equal groups"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group to 5"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit to 5"),
        ("nemotron3", {"layers_block_type": ["mamba", "rwkv"]}, "for each layer"),
        ("nemotron3", {"layers_block_type": "ME"}, "not a list"),
        ("granite4", {"mamba_n_heads": 7}, "144 channels"),
        ("gemma4_unified", {"num_kv_shared_layers": 1}, "no layer like itself"),
        ("qwen3_5", {"architectures": ["Qwen3_5ForSequenceClassification"]}, "something else"),
        ("mistral3", {"text_config": {"model_type": "gpt2"}}, "must be mistral or ministral"),
        ("qwen3_5", {"text_config": []}, "text_config to .*not an object"),
    ],
)
def test_a_bad_setting_is_named(family, tmp_path, name, changes, complaint):
    shutil.copy(family(name)[0] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartError, match=complaint):
        read_spec(tmp_path)
