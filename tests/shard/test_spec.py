import json
import shutil
from collections import Counter

import pytest
from transformers import AutoConfig

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.decoder import DecoderSpec
from plimsoll_shard.spec.family import FAMILIES
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.partition import all_ranks
from plimsoll_shard.spec.rope import Rope
from tests.support.checkpoints import edit_json


def attention_layers(spec):
    return [layer for layer in spec.all_layers() if isinstance(layer, Attention)]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": ...}, "has no model_type"),
        ({"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rotary type 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "has no factor"),
        ({"rope_scaling": "linear"}, "not an object"),
        ({"attention_bias": "false"}, "not true or false"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"model_type": "mixtral", "num_local_experts": 1}, "num_experts_per_tok to 2"),
        ({"model_type": "baichuan", "max_position_embeddings": ...}, "ALiBi"),
        ({"model_type": "baichuan", "architectures": ["BaichuanForCausalLM"]}, "normalised"),
        ({"hidden_size": "72"}, 'hidden_size to "72", not a positive number'),
        ({"hidden_size": True}, "hidden_size to true, not a positive number"),
        ({"hidden_size": 72.5}, "hidden_size to 72.5, not a whole number"),
        ({"hidden_size": None}, "^config.json has no hidden_size.$"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps to NaN, not a positive number"),
        ({"num_key_value_heads": 0}, "num_key_value_heads to 0, not a positive number"),
        ({"attention_bias": 2}, "^config.json sets attention_bias to 2, not true or false.$"),
        ({"architectures": "LlamaForCausalLM"}, "architectures to .*, not a list"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, 'factor to "2", not a positive'),
        ({"head_dim": 7}, "head size of 7"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"model_type": "mixtral"}, "has no num_local_experts"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, r"no_rope_layers to \[1\]"),
        ({"model_type": "gemma3", "text_config": []}, r"text_config to \[\], not an object"),
        ({"model_type": "gemma3", "text_config": {"head_dim": -1}}, "head_dim to -1"),
        ({"num_key_value_heads": 2}, "9 query heads for 2 KV heads"),
    ],
)
def test_what_is_not_understood_is_named(tiny_model, tmp_path, changes, complaint):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartError, match=complaint):
        read_spec(tmp_path)


def test_a_byte_order_mark_and_nulls_change_nothing(tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text())
    config |= {"head_dim": None, "rope_scaling": None, "sliding_window": None}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert read_spec(tmp_path) == read_spec(tiny_model)


def test_whole_floats_are_counts_and_0_and_1_are_switches(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", hidden_size=72.0, num_hidden_layers=2.0, mlp_bias=0)
    assert repr(read_spec(tmp_path)) == repr(read_spec(tiny_model))


@pytest.mark.parametrize(
    ("keys", "window"),
    [
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, 0),
        ({"model_type": "qwen2", "sliding_window": -1, "max_window_layers": -1}, 0),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 0}, 4096),
    ],
)
def test_a_window_may_be_turned_off(tiny_model, tmp_path, keys, window):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", architectures=..., max_position_embeddings=8192, **keys)
    assert [layer.window for layer in attention_layers(read_spec(tmp_path))] == [window] * 2


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"baichuan", "kimi_k2", "mimo"}))
def test_a_key_left_out_means_what_it_does_in_transformers(tmp_path, model_type):
    sizes = ["vocab_size", "intermediate_size", "moe_intermediate_size", "num_local_experts"]
    sparse = dict.fromkeys(sizes, 16) | {"hidden_size": 256, "num_attention_heads": 64}
    sparse |= {"model_type": model_type, "num_hidden_layers": 30, "use_sliding_window": True}
    (tmp_path / "config.json").write_text(json.dumps(sparse))
    ours = read_spec(tmp_path)
    assert isinstance(ours, DecoderSpec)
    AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert ours == read_spec(tmp_path)


@pytest.mark.parametrize("model_type", ["gemma3_text", "smollm3"])
def test_these_families_need_no_key_but_their_type(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours = read_spec(tmp_path)
    AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert ours == read_spec(tmp_path)


def test_gemma_3_27b_from_the_few_keys_that_its_file_has(tmp_path):
    text = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
    text |= {"query_pre_attn_scalar": 168, "sliding_window": 1024, "model_type": "gemma3_text"}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    config = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_spec(tmp_path)
    assert (spec.model_type, spec.dtype, spec.overflows_float16) == ("gemma3", "bfloat16", True)
    assert (spec.vocab_size, spec.max_positions) == (262_208, 131_072)
    layers = Counter((x.window, x.rope, x.scale) for x in attention_layers(spec))
    assert layers == {
        (1024, Rope(128, 1e4), 168**-0.5): 52,
        (0, Rope(128, 1e6, "linear", 8), 168**-0.5): 10,
    }


@pytest.mark.parametrize(("factor", "context"), [(None, 131_072), (16, 262_144), (2, 32_768)])
def test_the_flags_scale_gemma_3_from_the_context_before_its_own_scaling(tmp_path, factor, context):
    config = {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_spec(tmp_path, ModelOptions(rope_factor=factor))
    assert (attention_layers(spec)[5].rope.factor, spec.max_positions) == (factor or 8, context)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_gemma_3_takes_its_dtype_from_the_text_config_if_only_that_has_one(tmp_path, key):
    config = {"model_type": "gemma3", "text_config": {key: "bfloat16"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_spec(tmp_path).dtype == "bfloat16"


@pytest.mark.parametrize("model_type", ["mistral", "phi3"])
@pytest.mark.parametrize(("window", "kept"), [(2047, 2047), (2048, 0), (2**20, 0)])
def test_a_window_that_covers_the_context_is_full_attention(
    tiny_model, tmp_path, model_type, window, kept
):
    shutil.copy(tiny_model / "config.json", tmp_path)
    changes = {"model_type": model_type, "architectures": ..., "pad_token_id": 0}
    edit_json(tmp_path / "config.json", sliding_window=window, **changes)
    (layout,) = read_spec(tmp_path).page_layouts(1, "float32")
    assert [group.window for group in layout.groups] == [kept]


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    ("saved", "kind", "factor", "expected"),
    [
        (None, None, 2.5, ("linear", 2.5, 5120)),
        (None, "linear", None, ("linear", 1, 2048)),
        (YARN, None, None, ("yarn", 4, 8192)),
        (YARN | {"max_position_embeddings": 2**20}, None, None, ("yarn", 4, 8192)),
        (YARN, "yarn", 2, ("yarn", 2, 4096)),
        ({"type": "dynamic", "factor": 2}, None, 1, ("linear", 1, 2048)),
    ],
)
def test_scaling_stretches_the_context(tiny_model, tmp_path, saved, kind, factor, expected):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", rope_scaling=saved)
    model = read_spec(tmp_path, ModelOptions(rope_scaling=kind, rope_factor=factor))
    rope = attention_layers(model)[0].rope
    assert (rope.kind, rope.factor, model.max_positions) == expected


def test_scaling_added_to_a_newer_file_keeps_its_base(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    newer = {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    edit_json(tmp_path / "config.json", rope_scaling=YARN, **newer)
    rope = attention_layers(read_spec(tmp_path))[0].rope
    assert (rope.kind, rope.theta) == ("yarn", 1e6)


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (28, 4), (8, 8), (5, 1), (15, 5)])
def test_any_shard_count_gives_each_query_head_one_owner(
    tiny_model, tmp_path, query_heads, kv_heads
):
    shutil.copy(tiny_model / "config.json", tmp_path)
    heads = {"num_attention_heads": query_heads, "num_key_value_heads": kv_heads}
    edit_json(tmp_path / "config.json", **heads)
    model = read_spec(tmp_path)
    attention, mlp = (block.layer for block in model.layers[0])
    for count in range(1, query_heads + 1):
        model.require_shard_count(count)
        ranks = all_ranks(count)
        for layer, name in (attention, "q_proj"), (mlp, "up_proj"), (model.vocabulary, "head"):
            parts = [layer.weights(rank)[name] for rank in ranks]
            assert [row for part in parts for row in part.rows] == list(range(parts[0].outputs))
        for own_queries, own_kv in map(attention.own_heads, ranks):
            needed = {head // (query_heads // kv_heads) for head in own_queries}
            assert needed == set(own_kv) != set()
    with pytest.raises(StartError, match=f"at most {query_heads} shards"):
        model.require_shard_count(query_heads + 1)
