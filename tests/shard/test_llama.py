"""The model against transformers, in every form that a Llama checkpoint takes."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from plimsoll_proto.errors import StartError
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.spec.model import ModelOptions
from tests.support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors, save_tiny_llama
from tests.support.local_shard import LocalShard, logprob_error, request
from tests.support.oracle import TOLERANCE, Oracle, random_prompt
from tests.support.ranks import check_logprobs

PICKLES = ModelOptions(allows_pickles=True)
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
    requests = [request(prompt, 8, prompt_logprobs=True) for prompt in prompts]
    for prompt, sequence in zip(prompts, LocalShard(folder, **options).run(requests), strict=True):
        oracle.check_greedy(prompt, sequence.output, sequence.logprobs.logprobs)
        expected = oracle.logprobs_of(prompt)
        assert list(sequence.prompt_logprobs.logprobs) == pytest.approx(expected, abs=TOLERANCE)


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
    buffers = {"rotary_emb.inv_freq": torch.ones(4), "bias": torch.ones(1, 1, 8, 8).bool()}
    edit_tensors(copy, {f"model.layers.0.self_attn.{name}": x for name, x in buffers.items()})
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
    with pytest.raises(StartError, match=r"only safetensors, unless --allow-pickled-weights"):
        LocalShard(copy)


@pytest.fixture
def pickled(copy):
    """In two files, with tensors that are views: one transposed, and one that starts late."""
    tensors = load_file(copy / "model.safetensors")
    (copy / "model.safetensors").unlink()
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    tensors["model.norm.weight"] = torch.cat((torch.ones(5), tensors["model.norm.weight"]))[5:]
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, copy / file)
    (copy / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return copy


def test_pickled_weights_load_on_request(pickled, tiny_oracle):
    check_logprobs(pickled, tiny_oracle, options=PICKLES)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_is_read_as_tensors_or_not_at_all(pickled, tiny_oracle):
    def refused(complaint):
        with pytest.raises(StartError, match=complaint):
            check_logprobs(pickled, tiny_oracle, options=PICKLES)

    file = pickled / "pytorch_model-1.bin"
    file.write_bytes(file.read_bytes()[:-100])
    refused("cannot be read.*Download it again")
    torch.save({"weight": MakesAFolder(pickled / "made")}, file)
    refused("holds more than named tensors")
    assert not (pickled / "made").exists()
    torch.save({}, file, _use_new_zipfile_serialization=False)
    refused("format of torch before 1.6")
    file.unlink()
    refused("has no pytorch_model-1.bin, a part of its weights")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernels", KERNELS)
def test_half_precision_errs_little_more_than_in_transformers(tiny_model, dtype, kernels):
    ours, theirs = logprob_error(tiny_model, random_prompt(500, VOCAB_SIZE), dtype, kernels)
    assert 0 < ours <= 1.5 * theirs
