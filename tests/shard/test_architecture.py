import json
import shutil
from dataclasses import replace

import pytest

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.architecture import read_architecture
from plimsoll_shard.models.partition import partition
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
        ({"hidden_size": "72"}, 'hidden_size to "72", not a positive number'),
        ({"num_key_value_heads": 2}, "9 query heads for 2 KV heads"),
    ],
)
def test_what_is_not_understood_is_named(tiny_model, tmp_path, changes, complaint):
    shutil.copy(tiny_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartError, match=complaint):
        read_architecture(tmp_path)


def test_a_byte_order_mark_and_nulls_change_nothing(tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text())
    config |= {"head_dim": None, "rope_scaling": None, "sliding_window": None}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert read_architecture(tmp_path) == read_architecture(tiny_model)


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (28, 4), (8, 8), (5, 1), (15, 5)])
def test_any_shard_count_gives_each_query_head_one_owner(tiny_model, query_heads, kv_heads):
    model = replace(read_architecture(tiny_model), query_heads=query_heads, kv_heads=kv_heads)
    for count in range(1, query_heads + 1):
        ranks = [partition(model, count, rank) for rank in range(count)]
        for name, size in ("query_heads", query_heads), ("intermediate", 101), ("vocabulary", 500):
            assert [item for own in ranks for item in getattr(own, name)] == list(range(size))
        for own in ranks:
            needed = {head // (query_heads // kv_heads) for head in own.query_heads}
            assert needed == set(own.kv_heads) != set()
    with pytest.raises(StartError, match=f"at most {query_heads} shards"):
        partition(model, query_heads + 1, 0)
