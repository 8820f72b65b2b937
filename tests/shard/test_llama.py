"""The model against transformers, in every form that a Llama checkpoint takes."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from plimsoll_proto.errors import StartError
from plimsoll_shard.ops.cpu import _kernels
from tests.support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors, save_tiny_llama
from tests.support.local_shard import LocalShard, logprob_error, work
from tests.support.oracle import TOLERANCE, Oracle, random_prompt

KERNELS = [*_kernels.instruction_sets(), "reference"]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def check_against_transformers(folder, **options):
    oracle = Oracle(folder)
    prompts = [random_prompt(length, VOCAB_SIZE) for length in (1, 31, 32, 33, 300)]
    works = [work(prompt, 8, scores_prompt=True) for prompt in prompts]
    for prompt, sequence in zip(prompts, LocalShard(folder, **options).run(works), strict=True):
        oracle.check_greedy(prompt, sequence.output, sequence.scores.logprobs)
        expected = oracle.logprobs_of(prompt)
        assert list(sequence.prompt_scores.logprobs) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("kernels", KERNELS)
def test_every_back_end(tiny_model, kernels):
    check_against_transformers(tiny_model, kernels=kernels, step_tokens=200)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"hidden_size": 63, "head_dim": 20, "num_key_value_heads": 9},
        {"num_key_value_heads": 1, "rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
        {"max_shard_size": "100KB"},
    ],
    ids=str,
)
def test_every_variant(tmp_path, changes):
    check_against_transformers(save_tiny_llama(tmp_path, **changes))


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_the_layout_of_transformers_4_with_its_leftover_buffers(copy):
    edit_json(copy / "config.json", rope_parameters=..., rope_theta=500, rope_scaling=LLAMA3)
    edit_tensors(copy, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    check_against_transformers(copy)


@pytest.mark.parametrize("head", ["same", "different"])
def test_a_tied_checkpoint_that_ships_an_output_layer(copy, head):
    edit_json(copy / "config.json", tie_word_embeddings=True)
    if head == "same":
        embedding = load_file(copy / "model.safetensors")["model.embed_tokens.weight"]
        edit_tensors(copy, {"lm_head.weight": embedding.clone()})
    check_against_transformers(copy)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"lm_head.weight": None}, "has no tensor lm_head.weight"),
        (
            {"model.layers.0.mlp.up_proj.bias": torch.ones(101)},
            "holds model.layers.0.mlp.up_proj.b",
        ),
        ({"model.norm.weight": torch.ones(7)}, r"shape \(7,\), but config.json implies \(72,\)"),
        ({"model.norm.weight": torch.ones(72, dtype=torch.int8)}, "is stored as I8"),
    ],
)
def test_a_tensor_that_does_not_fit_the_configuration_is_named(copy, changes, complaint):
    edit_tensors(copy, changes)
    with pytest.raises(StartError, match=complaint):
        LocalShard(copy)


def test_a_truncated_file_is_named(copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartError, match=r"model\.safetensors cannot be read.*Download it again"):
        LocalShard(copy)


def test_pickled_weights_are_not_loaded(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(StartError, match="only safetensors"):
        LocalShard(copy)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernels", KERNELS)
def test_half_precision_errs_little_more_than_in_transformers(tiny_model, dtype, kernels):
    ours, theirs = logprob_error(tiny_model, random_prompt(500, VOCAB_SIZE), dtype, kernels)
    assert 0 < ours <= 1.5 * theirs
