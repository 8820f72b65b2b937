"""--hf-overrides gives the model that an edited config.json would."""

import json
from dataclasses import replace

import pytest

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 1024}
LLAMA |= {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
OLD = LLAMA | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
NEW = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
WITH_YARN = LLAMA | {"rope_parameters": YARN | {"rope_theta": 5e5}}


def wrapped(text):
    return {"model_type": "mistral3", "text_config": text | {"model_type": "mistral"}}


@pytest.fixture
def spec(tmp_path):
    def read(config, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        read = read_spec(tmp_path, ModelOptions(config_overrides=overrides or {}))
        return replace(read, options=ModelOptions())

    return read


@pytest.mark.parametrize(
    ("config", "overrides", "edited"),
    [
        (LLAMA, {"max_position_embeddings": 9}, LLAMA | {"max_position_embeddings": 9}),
        (OLD, {"rope_scaling": YARN}, WITH_YARN),
        (OLD, {"rope_parameters": YARN}, WITH_YARN),
        (NEW, {"rope_scaling": YARN}, WITH_YARN),
        (NEW, {"rope_parameters": YARN}, WITH_YARN),
        (NEW, {"rope_theta": 7.0}, LLAMA | {"rope_theta": 7.0}),
        (NEW, {"rope_parameters": {"rope_theta": 7.0}}, LLAMA | {"rope_theta": 7.0}),
        (wrapped(NEW), {"text_config": {"rope_parameters": YARN}}, wrapped(WITH_YARN)),
        (wrapped(NEW), {"text_config": {"rope_scaling": YARN}}, wrapped(WITH_YARN)),
    ],
)
def test_an_override_is_an_edit(spec, config, overrides, edited):
    assert spec(config, overrides) == spec(edited) != spec(config)


@pytest.mark.parametrize(
    ("config", "overrides", "complaint"),
    [
        (wrapped(NEW), {"rope_scaling": YARN}, "which this model has under text_config"),
        (NEW, {"text_config": {"rope_scaling": YARN}}, "but this model has none"),
        (NEW, {"rope_scalling": YARN}, "sets rope_scalling, which is not in config.json"),
        (wrapped(NEW), {"text_config": {"head_dtype": "float32"}}, "sets head_dtype"),
        (wrapped(NEW), {"head_dtype": "float32"}, "sets head_dtype"),
        (NEW, {"eos_token_id": 5}, "cannot set eos_token_id"),
        (LLAMA | {"model_type": "olmo2"}, {"rope_theta": 7}, "only for Plimsoll's own families"),
    ],
)
def test_an_override_that_would_go_unread_is_refused(spec, config, overrides, complaint):
    with pytest.raises(StartError, match=complaint):
        spec(config, overrides)
