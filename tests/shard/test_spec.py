import json
import shutil
from dataclasses import replace

import pytest
from transformers import AutoConfig

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.families import FAMILIES
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.partition import partition
from tests.support.checkpoints import edit_json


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


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"baichuan"}))
def test_a_key_left_out_means_what_it_does_in_transformers(tmp_path, model_type):
    sizes = ["vocab_size", "intermediate_size", "moe_intermediate_size", "num_local_experts"]
    sparse = dict.fromkeys(sizes, 16) | {"hidden_size": 128, "num_attention_heads": 64}
    sparse |= {"model_type": model_type, "num_hidden_layers": 30, "use_sliding_window": True}
    (tmp_path / "config.json").write_text(json.dumps(sparse))
    ours = read_spec(tmp_path)
    AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert ours == read_spec(tmp_path)


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    ("saved", "kind", "factor", "expected"),
    [
        (None, None, 2.5, ("linear", 2.5, 5120)),
        (None, "linear", None, ("linear", 1, 2048)),
        (YARN, None, None, ("yarn", 4, 8192)),
        (YARN, "yarn", 2, ("yarn", 2, 4096)),
        ({"type": "dynamic", "factor": 2}, None, 1, ("linear", 1, 2048)),
    ],
)
def test_scaling_stretches_the_context(tiny_model, tmp_path, saved, kind, factor, expected):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", rope_scaling=saved)
    model = read_spec(tmp_path, ModelOptions(rope_scaling=kind, rope_factor=factor))
    assert (model.rope.kind, model.rope.scaling["factor"], model.max_positions) == expected


def test_scaling_added_to_a_newer_file_keeps_its_base(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    newer = {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    edit_json(tmp_path / "config.json", rope_scaling=YARN, **newer)
    rope = read_spec(tmp_path).rope
    assert (rope.kind, rope.theta) == ("yarn", 1e6)


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (28, 4), (8, 8), (5, 1), (15, 5)])
def test_any_shard_count_gives_each_query_head_one_owner(tiny_model, query_heads, kv_heads):
    model = replace(read_spec(tiny_model), query_heads=query_heads, kv_heads=kv_heads)
    for count in range(1, query_heads + 1):
        ranks = [partition(model, count, rank) for rank in range(count)]
        for name, size in ("query_heads", query_heads), ("intermediate", 101), ("vocabulary", 500):
            assert [item for own in ranks for item in getattr(own, name)] == list(range(size))
        for own in ranks:
            needed = {head // (query_heads // kv_heads) for head in own.query_heads}
            assert needed == set(own.kv_heads) != set()
    with pytest.raises(StartError, match=f"at most {query_heads} shards"):
        partition(model, query_heads + 1, 0)
