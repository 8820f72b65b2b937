"""Checkpoints that llm-compressor, ModelOpt and transformers have quantized."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from tests.compat.makers import LLM_COMPRESSOR, MODELOPT
from tests.support.checkpoints import save_tiny
from tests.support.local_shard import request
from tests.support.oracle import Oracle
from tests.support.quantized import read_tensors
from tests.support.ranks import check_logprobs, run_on_ranks
from tests.support.real_text import download_360m, perplexity, reference_texts
from tests.support.server import ROOT

pytestmark = pytest.mark.compat

RECIPES = [*LLM_COMPRESSOR, *MODELOPT, "transformers-fp8", "transformers-mxfp4"]
# On 2 shards the MLP's second slice starts at 192, inside a block.
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.08}
MODELS = {
    "llama": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen3_moe": {"num_attention_heads": 6, "num_key_value_heads": 2, "moe_intermediate_size": 384},
}


def run_makers(source, out, *recipes):
    libraries = ROOT / ".compat" / "makers"
    assert libraries.exists(), f"{libraries} is missing: run `make compat`"
    command = [sys.executable, Path(__file__).with_name("makers.py"), source, out, *recipes]
    environment = os.environ | {"PYTHONPATH": str(libraries)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.fixture(scope="module", params=MODELS)
def tiny(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    source = save_tiny(out / "source", request.param, **SHAPE | MODELS[request.param])
    run_makers(source, out, *RECIPES)
    return out


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_logprobs_are_those_of_the_librarys_own_dequantized_weights(tiny, recipe):
    packed, oracle = tiny / recipe / "packed", Oracle(tiny / recipe / "twin")
    if (tiny.name[:5], recipe) != ("llama", "transformers-mxfp4"):  # which quantizes only experts
        assert any(
            tensor.itemsize == 1 or not tensor.is_floating_point()
            for tensor in read_tensors(packed).values()
        )
    assert read_spec(packed).quantization.formats
    for shards in 1, 2:
        check_logprobs(packed, oracle, shards=shards)


@pytest.mark.parametrize("recipe", ["fp8-tensor", "modelopt-fp8"])
def test_their_cache_scales_are_used(tiny, recipe):
    options = ModelOptions(kv_cache_dtype="float8_e4m3fn")
    with_scales, without = (
        run_on_ranks(
            tiny / recipe / name, [request(range(3, 60), 1, prompt_logprobs=True)], options=options
        )[0].prompt_logprobs.logprobs
        for name in ("packed", "twin")
    )
    exact = Oracle(tiny / recipe / "twin").logprobs_of(list(range(3, 60)))
    assert with_scales != pytest.approx(without, abs=0.01)
    errors = [
        sum(abs(a - b) for a, b in zip(each, exact, strict=True)) for each in (with_scales, without)
    ]
    assert errors[0] < 1.5 * errors[1]


# The tools' own models quantize activations too in the last two, and Plimsoll does not.
@pytest.mark.parametrize(
    ("recipe", "tolerance"),
    [
        ("w4a16", 0.005),
        ("nvfp4", 0.005),
        ("mxfp4", 0.005),
        ("fp8-channel", 0.02),
        ("modelopt-fp8", 0.05),
    ],
)
def test_a_real_model_has_the_tools_own_perplexity(tmp_path, recipe, tolerance):
    source = download_360m()
    texts = reference_texts(source)
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    run_makers(source, tmp_path, recipe)
    theirs = float((tmp_path / recipe / "perplexity").read_text())
    ours = perplexity(tmp_path / recipe / "packed", texts)
    print(f"{recipe}: the tool {theirs:.3f}, Plimsoll {ours:.3f}")
    assert ours == pytest.approx(theirs, rel=tolerance)
