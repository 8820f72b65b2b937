"""Real models: their error, what quantizing costs them, and the memory that loading takes."""

import gc
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from plimsoll_proto.sizes import MIB
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.weights import rounding
from tests.support.checkpoints import GPT2, SMOLLM3, SMOLLM3_REVISION
from tests.support.formats import save_format
from tests.support.local_shard import request, shard_config
from tests.support.oracle import Oracle
from tests.support.ranks import measure_loading, run_on_ranks
from tests.support.real_text import (
    distributions,
    divergence,
    download_360m,
    perplexity,
    reference_texts,
)

pytestmark = pytest.mark.soak

INT8 = ModelOptions(quantize="int8")


@pytest.fixture(scope="module")
def folder():
    return download_360m()


def test_smollm3_in_bfloat16_errs_no_more_than_in_transformers():
    patterns = ["*.json", "*.jinja", "*.safetensors"]
    folder = Path(snapshot_download(SMOLLM3, revision=SMOLLM3_REVISION, allow_patterns=patterns))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # Few, because torch multiplies bfloat16 slowly on a CPU that has no instructions for it.
    tokens = tokenizer.encode(topics["objects"]).ids[:64]

    def in_transformers(dtype):
        logprobs = torch.tensor(Oracle(folder, dtype).logprobs_of(tokens))
        gc.collect()  # the model takes 12 GB in float32, so only one is held at a time
        return logprobs

    exact, theirs = in_transformers(torch.float32), in_transformers(torch.bfloat16)
    requests = [request(tokens, 1, prompt_logprobs=True)]
    (sequence,) = run_on_ranks(folder, requests, dtype="bfloat16", context=96, step_tokens=32)
    ours = torch.tensor(sequence.prompt_logprobs.logprobs)
    our_error, their_error = ((each - exact).abs() for each in (ours, theirs))
    for name, error in ("Plimsoll", our_error), ("transformers", their_error):
        print(
            f"{name}: mean {error.mean():.4f}, median {error.median():.4f}, max {error.max():.4f}"
        )
    # One token can dominate a mean, so the median is compared too.
    for statistic in torch.mean, torch.median, torch.max:
        assert 0 < statistic(our_error) <= statistic(their_error)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (INT8, 0.01),
        (ModelOptions(quantize="fp8"), 0.02),
        (ModelOptions(kv_cache_dtype="float8_e4m3fn"), 0.02),
    ],
    ids=["int8", "fp8", "fp8 cache"],
)
def test_8_bits_keep_the_perplexity_of_bfloat16(folder, options, tolerance):
    texts = reference_texts(folder)
    exact, rounded = perplexity(folder, texts), perplexity(folder, texts, options)
    print(f"{sum(map(len, texts))} tokens: bfloat16 {exact:.3f}, 8 bits {rounded:.3f}")
    assert exact != rounded == pytest.approx(exact, rel=tolerance)


def test_int4_diverges_no_more_than_q4_0(folder, monkeypatch):
    texts, options = reference_texts(folder), ModelOptions(quantize="int4")
    exact = distributions(folder, texts)
    ours = divergence(exact, distributions(folder, texts, options))

    def as_q4_0(groups, _):
        return groups.gather(1, groups.abs().argmax(dim=1, keepdim=True)) / -8

    # In float32, so it is spared the rounding of activations and of the LM head.
    monkeypatch.setattr(rounding, "_search_scales", as_q4_0)
    monkeypatch.setitem(rounding._SCALE_DTYPES, 2, torch.float16)
    theirs = divergence(exact, distributions(folder, texts, options, "float32"))
    print(f"KL divergence: int4 {ours:.4f}, Q4_0's weights {theirs:.4f}")
    assert ours <= theirs


@pytest.mark.parametrize("form", ["gptq", "awq"])
def test_integer_activations_add_little_to_the_divergence_of_4_bits(folder, tmp_path, form):
    texts, packed = reference_texts(folder), save_format(folder, tmp_path / form, form)
    exact = distributions(folder, texts)
    own, rounded = (
        divergence(exact, distributions(packed, texts, dtype=dtype))
        for dtype in ("float32", "bfloat16")
    )
    print(f"KL divergence of {form}: {own:.4f} in floats, {rounded:.4f} as it is served")
    assert rounded < 1.1 * own


@pytest.mark.parametrize(
    "form", ["bfloat16", "int8", "int4", "gptq", "awq", "fp8 by block", "nvfp4"]
)
def test_loading_takes_the_weights_and_at_most_the_largest_tensor_more(folder, tmp_path, form):
    is_at_load = form in ("int8", "int4")
    if form != "bfloat16" and not is_at_load:
        folder = save_format(folder, tmp_path / form, form)
    model = read_spec(folder, ModelOptions(quantize=form if is_at_load else None))
    kept, peak = measure_loading(shard_config(folder, dtype="bfloat16", spec=model))
    embedding = 2 * model.vocab_size * model.vocabulary.hidden_size
    weights = model.cpu_weight_bytes(Rank(), "bfloat16")
    print(
        f"{form}: {weights / MIB:.0f} MiB in theory, {kept / MIB:.0f} kept, {peak / MIB:.0f} peak"
    )
    # All that is held in bfloat16 is compressed by nearly a quarter.
    floats = {"bfloat16": weights, "int4": 0, "gptq": 0, "awq": 0}.get(form, embedding)
    if CpuKernels(torch.bfloat16, _kernels.instruction_sets()[0], 1).packer.compresses:
        weights -= 0.24 * floats
    assert kept == pytest.approx(weights, rel=0.1)
    assert peak <= weights + embedding


def test_transformers_loads_a_model_without_a_second_copy():
    folder = snapshot_download(GPT2, allow_patterns=["config.json", "model.safetensors"])
    kept, peak = measure_loading(shard_config(folder))
    print(f"gpt2: {kept / MIB:.0f} MiB kept, {peak / MIB:.0f} peak")
    weights, embedding = 4 * 124_439_808, 4 * 50257 * 768
    assert kept == pytest.approx(weights, rel=0.1)
    assert peak <= 1.1 * weights + embedding
