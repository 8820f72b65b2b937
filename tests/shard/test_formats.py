"""FP8, compressed-tensors, ModelOpt and MXFP4, against transformers on the same rounded weights."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.matrix import MatrixSlice
from plimsoll_shard.weights.matrix_reader import MatrixReader
from tests.support.checkpoints import edit_tensors, save_tiny
from tests.support.formats import (
    FORMATS,
    INT4,
    compressed,
    fp8,
    integers,
    mxfp4,
    save_format,
    save_packed,
)
from tests.support.oracle import Oracle
from tests.support.quantized import save_copy
from tests.support.ranks import check_logprobs

# On 2 shards the second rank's slices start at 192 and 80: inside a block, and inside a group.
SHAPE = {"hidden_size": 160, "head_dim": 32, "intermediate_size": 160, "initializer_range": 0.1}
# Its first layer is dense.
MIXTURE = SHAPE | {"moe_intermediate_size": 160, "num_experts": 4, "mlp_only_layers": [0]}
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("source"), "qwen3_moe", **MIXTURE)


@pytest.fixture
def quantize(source, tmp_path):
    def quantize(name):
        folder = save_format(source, tmp_path / "packed", name, tmp_path / "twin")
        return folder, Oracle(tmp_path / "twin")

    return quantize


@pytest.mark.parametrize("name", FORMATS)
def test_dense_layers_and_experts_in_every_format(quantize, name):
    folder, oracle = quantize(name)
    for shards in 1, 2:
        check_logprobs(folder, oracle, shards=shards)


def test_the_definitions_run_mixed_formats(quantize):
    check_logprobs(*quantize("mixed"), kernels="reference")


@pytest.mark.parametrize("name", FORMATS)
def test_any_part_of_a_matrix_can_be_read(quantize, name):
    folder, oracle = quantize(name)
    expected = oracle.model.get_submodule(Q_PROJ).weight
    reader = MatrixReader(Checkpoint(folder, False), read_spec(folder).quantization)
    for rows, columns in (range(5, 175), range(3, 131)), (range(287, 288), range(129, 130)):
        matrix = reader.linear(Q_PROJ, MatrixSlice((288, 160), rows, columns)).dequantize()
        torch.testing.assert_close(
            matrix.read(0, len(rows)), expected[rows][:, columns], atol=0, rtol=1e-6
        )


@pytest.mark.parametrize(
    ("settings", "packers"),
    [
        FORMATS["fp8 by block"],
        ({"quant_method": "fp8"}, {"": partial(fp8, rows=0, columns=0, suffix="_scale_inv")}),
        ({"quant_method": "mxfp4"}, {"experts": partial(mxfp4, in_blocks=True), "": None}),
    ],
    ids=["fp8 by block", "fp8 by expert", "mxfp4"],
)
def test_experts_that_are_stacked_in_one_tensor(tmp_path, settings, packers):
    source = save_tiny(tmp_path / "source", "qwen3_moe", save_original_format=False, **MIXTURE)
    folder = save_packed(source, tmp_path / "packed", settings, packers, tmp_path / "twin")
    check_logprobs(folder, Oracle(tmp_path / "twin"), shards=2)


@pytest.mark.parametrize("shards", [1, 2])
def test_fp8_at_load_has_a_scale_for_each_row(source, tmp_path, shards):
    tensors = load_file(source / "model.safetensors")
    rounded = {
        name: fp8(x, 1, 0)[1] for name, x in tensors.items() if name.endswith("_proj.weight")
    }
    oracle = Oracle(save_copy(source, tmp_path / "twin", tensors | rounded))
    check_logprobs(source, oracle, shards=shards, options=ModelOptions(quantize="fp8"))
    with pytest.raises(AssertionError, match="logprobs differ"):
        check_logprobs(source, oracle)


def test_the_tensors_decide_where_a_list_of_layers_is_wrong(source, tmp_path):
    settings, packers = FORMATS["fp8 by block"]
    settings = settings | {"ignored_layers": [Q_PROJ]}
    packers = {"o_proj": None} | packers
    folder = save_packed(source, tmp_path / "packed", settings, packers, tmp_path / "twin")
    check_logprobs(folder, Oracle(tmp_path / "twin"))


def test_settings_that_name_the_experts_as_transformers_5_does(tmp_path):
    source = save_tiny(tmp_path / "source", "mixtral", **SHAPE)
    settings = compressed("mixed-precision", targets={r"re:.*mlp\.experts": INT4}, type="float")
    packers = {
        "experts": partial(integers, bits=4, group_size=32),
        "": partial(fp8, rows=0, columns=0),
    }
    folder = save_packed(source, tmp_path / "packed", settings, packers, tmp_path / "twin")
    assert any(
        name.endswith("w1.weight_packed") for name in load_file(folder / "model.safetensors")
    )
    check_logprobs(folder, Oracle(tmp_path / "twin"))


def test_scales_of_activations_are_passed_over(quantize):
    folder, oracle = quantize("fp8 by tensor")
    names = "q_proj.input_scale", "o_proj.activation_scale", "k_scale", "v_proj.v_scale", "q_scale"
    edit_tensors(folder, {f"model.layers.0.self_attn.{name}": torch.tensor(7.0) for name in names})
    check_logprobs(folder, oracle)


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("fp8 by block", {"weight_scale_inv": torch.ones(2, 3)}, r"\(2, 3\).*implies \(3, 2\)"),
        ("fp8 by tensor", {"weight_scale": None}, "has no tensor .*weight_scale"),
        ("fp8 by tensor", {"weight": torch.ones(288, 160).to(torch.float8_e5m2)}, "as F8_E5M2"),
        ("fp8 by tensor", {"weight": torch.ones(288, 160)}, "holds .*weight_scale"),
        ("fp8 by tensor", {"pre_quant_scale": torch.ones(160)}, "holds .*pre_quant_scale"),
        ("int8 by channel", {"weight_zero_point": torch.ones(288, 1).char()}, "says symmetric"),
        ("nvfp4", {"weight_scale_2": None}, "has no tensor .*weight_scale_2"),
        ("nvfp4", {"weight_scale": torch.ones(288, 10).byte()}, "as U8. Supported: F8_E4M3"),
        ("mxfp4", {"weight_packed": torch.ones(80, 288).byte()}, r"implies \(288, 80\)"),
    ],
)
def test_tensors_that_do_not_fit_are_named(quantize, name, changes, complaint):
    folder, oracle = quantize(name)
    edit_tensors(folder, {f"{Q_PROJ}.{part}": tensor for part, tensor in changes.items()})
    with pytest.raises(StartError, match=complaint):
        check_logprobs(folder, oracle)
