"""Which format each layer has by a checkpoint's settings, and which settings are refused."""

import json
from dataclasses import replace

import pytest

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.quant_methods import read_quantization
from plimsoll_shard.spec.quantization import (
    FP8,
    MXFP4,
    MXFP8,
    NVFP4,
    UNQUANTIZED,
    Code,
    QuantizedFormat,
)
from tests.support.formats import INT4, compressed

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
GPTQ_4 = QuantizedFormat(Code.INT4, 128, scale_bytes=2, has_zero_points=True, zero_offset=1)
BLOCKS = replace(FP8, group_size=128, block_rows=128)
WEIGHT_ONLY_BLOCKS = replace(BLOCKS, rounds_inputs=False)
FLOAT8 = {"type": "float", "num_bits": 8}


@pytest.fixture
def read(tmp_path):
    def read(settings, flag=None, modelopt_file=None):
        if modelopt_file:
            content = json.dumps({"quantization": modelopt_file})
            (tmp_path / "hf_quant_config.json").write_text(content)
        config = {"dtype": "bfloat16", "quantization_config": settings}
        return read_quantization(tmp_path, config, flag)

    return read


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            GPTQ
            | {
                "dynamic": {
                    r"+:.*\.1\.": {"bits": 8, "group_size": -1},
                    "-:.*up_proj": {"bits": 16},
                }
            },
            {
                "1.mlp.up_proj": None,
                "1.mlp.down_proj": replace(GPTQ_4, code=Code.INT8, group_size=0),
                "11.mlp.down_proj": GPTQ_4,
            },
        ),
        (
            GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], "mlp.up_proj"]},
            {"0.mlp.up_proj": GPTQ_4, "0.mlp.down_proj": None},
        ),
        (
            GPTQ | {"quant_method": "AWQ", "modules_to_not_convert": ["gate", "model.layers.1."]},
            {"10.mlp.gate_proj": replace(GPTQ_4, zero_offset=0), "1.mlp.up_proj": None},
        ),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
            | {"modules_to_not_convert": ["model.layers.*.self_attn", "*.up_proj"]},
            {
                "3.self_attn.q_proj": None,
                "3.mlp.up_proj": None,
                "3.mlp.down_proj": BLOCKS,
            },
        ),
        (
            {
                "quant_method": "fp8",
                "weight_block_size": None,
                "ignored_layers": ["model.layers.1"],
            },
            {"1.mlp.up_proj": None, "12.mlp.up_proj": FP8},
        ),
        ({"quant_method": "fbgemm_fp8"}, {"0.mlp.up_proj": FP8}),
        ({"quant_method": "mxfp4"}, {"0.mlp.experts.down_proj": MXFP4, "0.self_attn.o_proj": None}),
        (
            {"quant_algo": "nvfp4", "ignore": ["model.layers.1.*", "*self_attn*"]},
            {"1.mlp.up_proj": None, "10.mlp.up_proj": NVFP4, "10.self_attn.q_proj": None},
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
                    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8_PB_WO"},
                },
            },
            {
                "0.mlp.experts.7.w1": NVFP4,
                "0.self_attn.q_proj": WEIGHT_ONLY_BLOCKS,
                "0.self_attn.k_proj": None,
            },
        ),
        (
            compressed(
                "mixed-precision",
                ignore=["re:.*o_proj"],
                targets={
                    "re:.*self_attn": FLOAT8 | {"strategy": "block", "block_structure": "128x128"},
                    "model.layers.0.self_attn.q_proj": FLOAT8
                    | {"group_size": 32, "scale_dtype": "torch.uint8"},
                },
                **INT4,
            ),
            {
                "0.self_attn.q_proj": MXFP8,
                "0.self_attn.k_proj": WEIGHT_ONLY_BLOCKS,
                "0.self_attn.o_proj": None,
                "0.mlp.up_proj": QuantizedFormat(Code.INT4, 32, scale_bytes=2),
            },
        ),
    ],
)
def test_each_layer_has_the_format_that_its_method_gives_it(read, settings, expected):
    quantization = read(settings)
    assert {name: quantization.format_of(f"model.layers.{name}") for name in expected} == expected


@pytest.mark.parametrize(
    ("weights", "activations", "rounds_inputs"),
    [
        (FLOAT8, FLOAT8 | {"dynamic": True}, True),
        (FLOAT8, {"type": "FLOAT"}, True),
        (FLOAT8, None, False),
        (FLOAT8, {"type": "int", "num_bits": 8}, False),
        (FLOAT8 | {"group_size": 32, "scale_dtype": "torch.uint8"}, FLOAT8, False),
        (INT4, FLOAT8, False),
    ],
)
def test_only_a_w8a8_scheme_gets_fp8_activations(read, weights, activations, rounds_inputs):
    groups = {"all": {"weights": weights, "input_activations": activations}}
    (found,) = read({"quant_method": "compressed-tensors", "config_groups": groups}).formats
    assert found.rounds_inputs == rounds_inputs


@pytest.mark.parametrize("settings", [None, {"quant_method": "modelopt"}, {"quant_method": "fp8"}])
def test_modelopts_own_file_is_read(read, settings):
    assert read(settings, modelopt_file={"quant_algo": "NVFP4"}).formats == [NVFP4]


@pytest.mark.parametrize("kv_cache", [None, "FP8"])
def test_an_export_that_leaves_the_weights_alone_is_unquantized(read, kv_cache):
    settings = {"quant_algo": None, "kv_cache_quant_algo": kv_cache}
    assert read(settings) == read(None, modelopt_file=settings) == UNQUANTIZED
    assert read(settings, "fp8").is_at_load


def test_cache_scales_for_another_type_are_noticed(read):
    int8_cache = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "int"}}
    assert not read(int8_cache).kv_scales_are_for_fp8
    assert not read({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}).kv_scales_are_for_fp8
    assert read(int8_cache | {"kv_cache_scheme": FLOAT8}).kv_scales_are_for_fp8
    assert read({"quant_algo": "FP8", "kv_cache_scheme": "FP8"}).kv_scales_are_for_fp8


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        (GPTQ, "gptq_marlin"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_algo": "FP8"}, "fp8"),
        ({"quant_algo": "NVFP4"}, "modelopt_fp4"),
        (compressed("float-quantized", **FLOAT8), "compressed-tensors"),
    ],
)
def test_the_flag_may_name_what_the_checkpoint_is(read, settings, flag):
    assert read(settings, flag) == read(settings)


@pytest.mark.parametrize(
    ("settings", "flag", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, None, 'quant_method to "bitsandbytes".*"gptq".*"fp8"'),
        (GPTQ | {"bits": 3}, None, "bits to 3.*Supported: 4, 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, 'checkpoint_format to "marlin"'),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, None, r"dynamic rule '\+:\.\*' sets bits to 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, None, "not a regular expression"),
        (GPTQ | {"group_size": 0}, None, "group_size to 0"),
        (GPTQ | {"quant_method": "awq", "version": "GEMV"}, None, 'version to "GEMV"'),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, 'fmt to "e5m2"'),
        ({"quant_method": "fp8", "weight_block_size": [128]}, None, "weight_block_size"),
        (
            {"quant_method": "fp8", "ignored_layers": "lm_head"},
            None,
            "ignored_layers .* not a list",
        ),
        ({"quant_algo": "W4A16_AWQ"}, None, 'quant_algo to "W4A16_AWQ".*"NVFP4"'),
        ({"quant_algo": "MIXED_PRECISION"}, None, "has no quantized_layers"),
        ({"quant_method": "modelopt"}, None, "has no quant_algo"),
        (compressed("marlin-24", **INT4), None, 'format to "marlin-24"'),
        (compressed("pack-quantized", num_bits=3), None, "num_bits to 3"),
        (compressed("dense", **INT4), None, "without save_compressed"),
        (compressed("float-quantized", **FLOAT8, symmetric=False), None, "floats with zero points"),
        (compressed("pack-quantized", ["re:("], **INT4), None, "not a regular expression"),
        (
            compressed("pack-quantized", **INT4)
            | {"transform_config": {"config_groups": {"R1": {}}}},
            None,
            "transform_config",
        ),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, None, '"sparse-24-bitmask"'),
        (GPTQ, "awq", "--quantize is awq, but config.json says that the weights are gptq"),
        (GPTQ, "eetq", "--quantize is eetq"),
        ({"quant_algo": "NVFP4"}, "fp8", "--quantize is fp8, but .* are modelopt"),
        (None, "mxfp4", "--quantize is mxfp4, but the checkpoint is not quantized"),
    ],
)
def test_other_formats_are_refused_by_name(read, settings, flag, complaint):
    with pytest.raises(StartError, match=complaint):
        read(settings, flag)


@pytest.mark.parametrize(
    ("family", "ignored", "float_matrices"),
    [
        ("mixtral", "re:.*gate", 0),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w1", 1),
        ("qwen3_moe", r"re:.*experts.*up_proj", 2 * 8),
        ("qwen3_moe", "re:.*experts[.]0[.]", 2 * 3),
    ],
)
def test_plan_counts_just_the_experts_that_are_left_out(tmp_path, family, ignored, float_matrices):
    def weight_bytes(*ignore):
        sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
        counts = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_local_experts": 8}
        config = {"model_type": family, "vocab_size": 9, **sizes, **counts}
        config["quantization_config"] = compressed("int-quantized", ignore)
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_spec(tmp_path).weight_bytes(Rank(), "bfloat16")

    assert weight_bytes(ignored) - weight_bytes() == float_matrices * 64 * (2 * 64 - (64 + 4))
