"""Models that run through transformers, and those that cannot."""

import logging
import os
import shutil
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_hook
from transformers import AutoConfig, GPT2Model
from transformers.models.gemma2.modeling_gemma2 import Gemma2MLP
from transformers.models.olmoe.modeling_olmoe import OlmoeExperts
from transformers.models.phi import modeling_phi

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.fallback.tracing import trace
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.family import FAMILIES
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.workspace import logit_rows
from tests.support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors, save_tiny
from tests.support.local_shard import LocalShard, request
from tests.support.oracle import Oracle, random_prompt
from tests.support.ranks import check_logprobs, check_sequence, start_ranks

WINDOW_THEN_FULL = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = WINDOW_THEN_FULL | {"head_dim": 16, "final_logit_softcapping": 3.0}
MODELS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma": {"head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    # Its two kinds of layer differ in the number and the size of their heads.
    "gemma4_text": GEMMA
    | {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8},
    # It scales its logits, and its full layers have no position embedding.
    "cohere2": WINDOW_THEN_FULL | {"logit_scale": 0.5},
    # Its `get_decoder()` gives its output layer.
    "modernbert-decoder": {"pad_token_id": 0, "local_attention": 80},
    "phi": {},
    "starcoder2": {"sliding_window": 40},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2},
    # Its linear layers are a subclass of torch's.
    "falcon": {},
}


@pytest.fixture(autouse=True)
def without_the_gemma_4_family(monkeypatch):
    """It is the fallback's test of layers whose heads differ."""
    monkeypatch.delitem(FAMILIES, "gemma4_text")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(name):
        folder = save_tiny(tmp_path_factory.mktemp(name), name, **MODELS[name])
        return folder, Oracle(folder, attn_implementation="eager")  # the one that caps scores

    return saved


@pytest.mark.parametrize("name", MODELS)
def test_every_model(saved, name, caplog):
    with caplog.at_level(logging.INFO):
        check_logprobs(*saved(name))
    assert f"{name} is not one of Plimsoll's own families: transformers runs" in caplog.text


def test_a_modelopt_export_that_quantizes_nothing(saved, tmp_path):
    folder, oracle = saved("phi")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    settings = {"quant_algo": None, "kv_cache_quant_algo": None}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    check_logprobs(tmp_path, oracle)


def test_the_reference_back_end(saved):
    check_logprobs(*saved("gemma2"), kernels="reference")


@pytest.mark.parametrize("change", [{"softcap": 0}, {"window": 0}, {"scale": 0.25}], ids=str)
def test_gemma_2_fails_without_what_it_asks_of_attention(saved, change):
    folder, oracle = saved("gemma2")
    layers = tuple(replace(layer, **change) for layer in read_spec(folder).layers)
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(folder, oracle, changes={"layers": layers})


def test_each_layer_has_its_own_heads(saved):
    layers = read_spec(saved("gemma4_text")[0]).layers
    assert [(each.kv_heads, each.head_size, each.window) for each in layers] == [
        (3, 16, 40),
        (1, 32, 0),
    ]


def test_a_sequence_gives_back_the_blocks_that_its_window_has_passed(saved):
    folder, oracle = saved("starcoder2")
    with start_ranks(folder, max_pages=6) as ranks:
        (group,) = ranks.capacity.cache_groups
        assert (group.window, group.pages_per_block) == (40, 1)
        assert ranks.capacity.pages <= 6  # of the 15 blocks that the sequence fills
        (sequence,) = ranks.run([request(random_prompt(400, VOCAB_SIZE), 70, prompt_logprobs=True)])
    assert len(sequence.output) == 70
    check_sequence(sequence, oracle)


def test_the_decoder_runs_once_and_logits_come_in_slices(saved):
    shard = LocalShard(saved("gemma2")[0], step_tokens=200)
    mlp_rows, head_rows = [], []

    def record(module, inputs, output):
        if isinstance(module, Gemma2MLP):
            mlp_rows.append(output.shape[1])
        if getattr(module, "out_features", None) == VOCAB_SIZE:
            head_rows.append(output.shape[1])

    with register_module_forward_hook(record):
        shard.run([request(random_prompt(150, VOCAB_SIZE), 1, prompt_logprobs=True)])
    assert mlp_rows == [150, 150]  # one for each layer
    assert (max(head_rows), sum(head_rows)) == (logit_rows(on_gpu=False), 150)


def test_nothing_of_transformers_is_patched(saved):
    environment, modules = dict(os.environ), set()
    with register_module_forward_hook(lambda module, *_: modules.add(module)):
        LocalShard(saved("gemma2")[0])
    assert {"Gemma2ForCausalLM", "Gemma2Model"} <= {type(each).__name__ for each in modules}
    assert [each for each in modules if "forward" in vars(each)] == []
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("model_type", "overflows"), [("gemma2", True), ("glm4", True), ("phi", False)]
)
def test_which_models_overflow_float16(tmp_path, model_type, overflows):
    AutoConfig.for_model(model_type, num_hidden_layers=2).save_pretrained(tmp_path)
    assert read_spec(tmp_path).overflows_float16 == overflows


def test_warmup_sends_every_row_to_the_same_experts(tmp_path, monkeypatch):
    # With this activation transformers runs the experts.
    folder = save_tiny(tmp_path, "olmoe", hidden_act="mish", **MODELS["olmoe"])
    routings, forward = [], OlmoeExperts.forward

    def record(self, rows, chosen, weights):
        if not chosen.is_meta:
            routings.append((len(chosen), len(chosen.unique())))
        return forward(self, rows, chosen, weights)

    monkeypatch.setattr(OlmoeExperts, "forward", record)
    check_logprobs(folder, Oracle(folder), lengths=())
    # Its two layers, one after the other, each with a full step for just two experts.
    assert ((48, 2), (48, 2)) in pairwise(routings)


def test_a_model_that_counts_positions_itself_is_refused(saved, monkeypatch):
    forward = modeling_phi.PhiRotaryEmbedding.forward

    def by_place(self, rows, position_ids):
        return forward(self, rows, torch.arange(rows.shape[1], device=rows.device)[None])

    monkeypatch.setattr(modeling_phi.PhiRotaryEmbedding, "forward", by_place)
    with pytest.raises(StartError, match="counts their positions itself"):
        check_logprobs(*saved("phi"))


def test_a_model_that_counts_positions_for_a_small_table_is_refused(tmp_path, monkeypatch):
    """Trained embeddings are small too, so the positions matter as much as the tokens."""
    forward = GPT2Model.forward
    monkeypatch.setattr(
        GPT2Model, "forward", lambda self, *args, position_ids, **rest: forward(self, *args, **rest)
    )
    folder = save_tiny(tmp_path, "gpt2")
    table = load_file(folder / "model.safetensors")["transformer.wpe.weight"]
    edit_tensors(folder, {"transformer.wpe.weight": table * 0.005 / table.std()})
    with pytest.raises(StartError, match="counts their positions itself"):
        LocalShard(folder)


def test_a_model_that_mixes_its_embeddings_is_refused(tmp_path, monkeypatch):
    forward = modeling_phi.PhiModel.forward

    def with_the_token_before(self, input_ids, inputs_embeds=None, **rest):
        rows = self.embed_tokens(input_ids)
        before = torch.cat([rows[:, :1], rows[:, :-1]], dim=1)
        return forward(self, inputs_embeds=rows + before, **rest)

    monkeypatch.setattr(modeling_phi.PhiModel, "forward", with_the_token_before)
    with pytest.raises(StartError, match="it mixes tokens"):
        LocalShard(save_tiny(tmp_path, "phi", vocab_size=32000))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"lm_head.bias": None}, r"has no tensor lm_head\.bias"),
        ({"extra.weight": torch.ones(1)}, r"holds extra\.weight"),
        ({"lm_head.bias": torch.ones(7)}, r"shape \(7,\), but config.json implies \(500,\)"),
    ],
)
def test_loading_is_as_strict_as_for_the_families(saved, tmp_path, changes, complaint):
    edit_tensors(save_tiny(tmp_path, "phi"), changes)
    with pytest.raises(StartError, match=complaint):
        check_logprobs(tmp_path, saved("phi")[1])


FEW = {"num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("model_type", "settings", "complaint"),
    [
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "not a decoder that generates text"),
        ("bert", FEW, "not causal"),
        ("mamba", FEW, "state-space"),
        ("jamba", {}, "state-space"),
        ("bloom", FEW, "does not use transformers' attention interface"),
        ("mpt", FEW, "does not use transformers' attention interface"),
        ("falcon", FEW | {"alibi": True}, "attention"),
        ("gpt_oss", FEW, "its attention takes s_aux"),
        ("deepseek_v3", FEW, "not of one even size"),
        ("phi", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
    ],
)
def test_what_cannot_be_served_is_named_from_its_config(tmp_path, model_type, settings, complaint):
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(StartError, match=f"^This {model_type} model cannot be served.*{complaint}"):
        trace(tmp_path, ModelOptions())


def test_longrope_is_served_up_to_where_it_would_switch(tmp_path):
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    settings = {"rope_parameters": factors, "max_position_embeddings": 131072}
    AutoConfig.for_model("phi3", **FEW, **settings).save_pretrained(tmp_path)
    assert trace(tmp_path, ModelOptions()).max_positions == 4096


def test_only_the_families_take_rope_scaling(saved):
    with pytest.raises(StartError, match="only for Plimsoll's own families"):
        read_spec(saved("phi")[0], ModelOptions(rope_factor=2))


def test_each_shard_needs_a_head(saved):
    spec = read_spec(saved("phi")[0])
    spec.require_shard_count(9)
    with pytest.raises(StartError, match="at most 9 shards"):
        spec.require_shard_count(10)


OWN_CODE = """
from pathlib import Path
from transformers import PhiConfig, PhiForCausalLM

Path({witness!r}).touch()

class OwnConfig(PhiConfig):
    model_type = "own"

class OwnModel(PhiForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_it_is_trusted(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder, witness = save_tiny(tmp_path / "own", "phi"), tmp_path / "has run"
    (folder / "own.py").write_text(OWN_CODE.format(witness=str(witness)))
    edit_json(folder / "config.json", model_type="own")
    with pytest.raises(StartError, match="does not know it"):
        read_spec(folder)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", auto_map=classes)
    with pytest.raises(StartError, match="needs --trust-remote-code"):
        read_spec(folder)
    assert not witness.exists()
    check_logprobs(folder, saved("phi")[1], options=ModelOptions(trusts_remote_code=True))
    assert witness.exists()


def test_trust_does_not_replace_a_model_that_transformers_knows(saved, tmp_path):
    folder = save_tiny(tmp_path, "phi")
    classes = {"AutoConfig": "first.Config", "AutoModelForCausalLM": "first.Model"}
    edit_json(folder / "config.json", auto_map=classes)
    check_logprobs(folder, saved("phi")[1], options=ModelOptions(trusts_remote_code=True))


def test_a_model_whose_positions_do_not_start_at_0_is_refused(tmp_path):
    save_tiny(tmp_path, "roberta", is_decoder=True, num_key_value_heads=9)
    with pytest.raises(StartError, match="counts their positions itself"):
        check_logprobs(tmp_path, Oracle(tmp_path))
