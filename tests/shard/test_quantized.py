"""GPTQ, AWQ and int8, against transformers running the same rounded weights in float32."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.quantization import INT4
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.matrix import FloatMatrix, MatrixSlice
from plimsoll_shard.weights.matrix_reader import MatrixReader
from plimsoll_shard.weights.rounding import round_rows
from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.local_shard import request
from tests.support.oracle import Oracle
from tests.support.quantized import pack, round_to_groups, save_copy, save_quantized
from tests.support.ranks import check_logprobs, run_on_ranks

# On 2 shards the second rank's heads start at column 192, and its MLP's at 164, inside a word.
SHAPE = {"hidden_size": 144, "head_dim": 32, "intermediate_size": 328, "initializer_range": 0.1}
FORMATS = {
    "gptq": {},
    "activation order": {"reorders": True},
    "gptq v2": {"method": "gptq_v2", "group_size": 32},
    "8 bits": {"bits": 8, "group_size": -1},
    "awq": {"method": "awq", "group_size": 64},
    "other settings for some layers": {
        "dynamic": {
            r"-:.*\.0\.self_attn\.k_proj|.*experts\.1\.": {},
            r"+:.*(up_proj|w3)": {"bits": 8, "group_size": 32},
            r"+:.*v_proj": {"desc_act": True},
        }
    },
}
INT8 = ModelOptions(quantize="eetq")
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("source"), "llama", **SHAPE)


@pytest.fixture
def quantize(source, tmp_path):
    def quantize(source=source, **how):
        folder = save_quantized(source, tmp_path / "packed", twin=tmp_path / "twin", **how)
        return folder, Oracle(tmp_path / "twin")

    return quantize


@pytest.mark.parametrize(("shards", "kernels"), [(1, "reference"), (1, "auto"), (2, "auto")])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(quantize, name, shards, kernels):
    check_logprobs(*quantize(**FORMATS[name]), shards=shards, kernels=kernels)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "activation order"),
        ("mixtral", "other settings for some layers"),
        ("qwen2", "awq"),
        ("gemma3", "gptq"),
        ("smollm3", "awq"),
    ],
)
def test_other_families(quantize, tmp_path, family, name):
    source = save_tiny(tmp_path / "source", family, **SHAPE)
    check_logprobs(*quantize(source, **FORMATS[name]), shards=2)


@pytest.mark.parametrize(
    ("family", "shards"),
    [("llama", 1), ("llama", 2), ("qwen3_moe", 2), ("gemma3_text", 1), ("smollm3", 1)],
)
def test_int8_rounds_each_row_to_255_levels(tmp_path, family, shards):
    folder = save_tiny(tmp_path / "source", family)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            step = weight.abs().amax(dim=1, keepdim=True) / 127
            tensors[name] = (weight / step).round() * step
    oracle = Oracle(save_copy(folder, tmp_path / "twin", tensors))
    check_logprobs(folder, oracle, shards=shards, options=INT8)
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(folder, oracle)


def as_int4(folder, twin):
    """A checkpoint of floats that has the values of `--quantize int4`."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            matrix = FloatMatrix(*weight.shape, lambda start, stop, x=weight: x[start:stop])
            rounded = round_rows(matrix, INT4, range(matrix.columns))
            tensors[name] = rounded.dequantize().read(0, matrix.rows)
    return save_copy(folder, twin, tensors)


@pytest.mark.parametrize(("family", "shards"), [("llama", 1), ("qwen3_moe", 2)])
def test_int4_is_the_same_on_any_shard_count(tmp_path, family, shards):
    folder = save_tiny(tmp_path / "source", family)
    oracle = Oracle(as_int4(folder, tmp_path / "twin"))
    check_logprobs(folder, oracle, shards=shards, options=ModelOptions(quantize="int4"))
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(folder, oracle)


@pytest.mark.parametrize(("is_tied", "shards"), [(True, 1), (True, 2), (False, 1)])
def test_int4_in_16_bits_rounds_activations_and_the_head_but_little(tmp_path, is_tied, shards):
    folder = save_tiny(tmp_path / "source", "llama", tie_word_embeddings=is_tied)
    tokens, options = list(range(3, 70)), ModelOptions(quantize="int4")
    requests = [request(tokens, 1, prompt_logprobs=True)]
    (sequence,) = run_on_ranks(folder, requests, shards=shards, options=options, dtype="float16")
    ours = torch.tensor(sequence.prompt_logprobs.logprobs)
    exact, in_floats = (
        torch.tensor(Oracle(each).logprobs_of(tokens))
        for each in (folder, as_int4(folder, tmp_path / "twin"))
    )
    share = (ours - in_floats).abs().mean() / (exact - in_floats).abs().mean()
    assert 0.02 < share < 0.2  # float16 alone gives a tenth of the lower bound


def test_the_other_convention_for_zero_points_gives_other_logprobs(quantize):
    folder, oracle = quantize()
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "format": "gptq_v2"}
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(folder, oracle)


@pytest.mark.parametrize("name", FORMATS)
def test_any_part_of_a_matrix_can_be_read(quantize, name):
    folder, oracle = quantize(**FORMATS[name])
    expected = oracle.model.get_submodule(Q_PROJ).weight
    reader = MatrixReader(Checkpoint(folder, False), read_spec(folder).quantization)
    for rows, columns in (range(5, 75), range(3, 131)), (range(287, 288), range(129, 130)):
        matrix = reader.linear(Q_PROJ, MatrixSlice((288, 144), rows, columns)).dequantize()
        assert torch.equal(matrix.read(0, len(rows)), expected[rows][:, columns])


def test_a_zero_point_of_zero_wraps_around_in_the_first_layout(quantize):
    def pack_from_zero(method, bits, size, codes, scales, zeros, groups):
        return pack(method, bits, size, codes * 0 + 3, scales * 0 + 1, zeros * 0, groups)

    folder, _ = quantize(pack=pack_from_zero)
    reader = MatrixReader(Checkpoint(folder, False), read_spec(folder).quantization)
    matrix = reader.dequantized(Q_PROJ, MatrixSlice((288, 144), range(288), range(144)))
    assert matrix.read(0, 288).unique().tolist() == [3]


def test_a_checkpoint_as_autogptq_left_it(quantize):
    folder, oracle = quantize(reorders=True)
    edit_json(folder / "config.json", quantization_config=...)
    settings = {"bits": 4, "group_size": 128, "desc_act": True, "model_file_base_name": None}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    edit_tensors(folder, {f"{Q_PROJ}.bias": torch.zeros(288).half()})
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    check_logprobs(folder, oracle)


def test_a_quantized_output_layer_with_autogptqs_bias_of_zeros(quantize, tmp_path):
    folder, _ = quantize(save_tiny(tmp_path / "source", "llama", vocab_size=504, **SHAPE))
    weight, groups = (
        load_file(folder / "model.safetensors")["lm_head.weight"],
        torch.arange(144) // 128,
    )
    codes, scales, zeros = round_to_groups(weight, 4, groups)
    parts = pack("gptq", 4, 128, codes, scales, zeros, groups) | {"bias": torch.zeros(len(weight))}
    head = {f"lm_head.{part}": tensor.contiguous() for part, tensor in parts.items()}
    edit_tensors(folder, head | {"lm_head.weight": None})
    rounded = (codes - zeros[:, groups]) * scales[:, groups].float()
    edit_tensors(tmp_path / "twin", {"lm_head.weight": rounded})
    check_logprobs(folder, Oracle(tmp_path / "twin"))


def test_activation_order_needs_no_g_idx_where_a_row_is_one_group(quantize):
    folder, oracle = quantize(group_size=-1, reorders=True)
    names = [name for name in load_file(folder / "model.safetensors") if name.endswith("g_idx")]
    edit_tensors(folder, dict.fromkeys(names))
    check_logprobs(folder, oracle)


def test_a_checkpoint_as_autoawq_left_it(quantize):
    folder, oracle = quantize(**FORMATS["awq"])
    edit_json(folder / "config.json", quantization_config=...)
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    check_logprobs(folder, oracle)


def test_the_flag_names_a_format_that_no_file_does(quantize):
    folder, oracle = quantize(reorders=True)
    edit_json(folder / "config.json", quantization_config=...)
    check_logprobs(folder, oracle, options=ModelOptions(quantize="marlin"))
    with pytest.raises(StartError, match="Name their format with --quantize gptq"):
        check_logprobs(folder, oracle)


def test_a_stray_settings_file_does_not_stop_a_float_model(tiny_model, tiny_oracle, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    check_logprobs(folder, tiny_oracle)


def test_the_flag_does_not_make_gptq_weights(tiny_model, tiny_oracle):
    with pytest.raises(StartError, match=r"holds no gptq weights.*--quantize int8"):
        check_logprobs(tiny_model, tiny_oracle, options=ModelOptions(quantize="gptq"))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"bias": torch.ones(288)}, r"holds model\.layers\.0\.self_attn\.q_proj\.bias"),
        ({"g_idx": None}, "has no tensor .*g_idx"),
        ({"g_idx": torch.arange(144).int()}, "names a group"),
    ],
)
def test_packed_tensors_that_do_not_fit_are_named(quantize, changes, complaint):
    folder, oracle = quantize(reorders=True)
    edit_tensors(folder, {f"{Q_PROJ}.{part}": tensor for part, tensor in changes.items()})
    with pytest.raises(StartError, match=complaint):
        check_logprobs(folder, oracle)
