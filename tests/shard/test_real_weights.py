"""Real models: their error, what quantizing costs them, and the memory that loading takes."""

import gc
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from plimsoll_proto.sizes import MIB
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from plimsoll_shard.spec.partition import Rank
from tests.support.checkpoints import GPT2, SMOLLM3, SMOLLM3_REVISION
from tests.support.formats import save_format
from tests.support.local_shard import request, shard_config
from tests.support.oracle import Oracle
from tests.support.ranks import measure_loading, run_on_ranks
from tests.support.real_text import download_360m, perplexity, reference_texts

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


@pytest.mark.parametrize("form", ["bfloat16", "int8", "gptq", "awq", "fp8 by block", "nvfp4"])
def test_loading_takes_the_weights_and_at_most_the_largest_tensor_more(folder, tmp_path, form):
    if form not in ("bfloat16", "int8"):
        folder = save_format(folder, tmp_path / form, form)
    model = read_spec(folder, INT8 if form == "int8" else None)
    kept, peak = measure_loading(shard_config(folder, dtype="bfloat16", spec=model))
    embedding = 2 * model.vocab_size * model.vocabulary.hidden_size
    weights = model.weight_bytes(Rank(), "bfloat16")
    print(
        f"{form}: {weights / MIB:.0f} MiB in theory, {kept / MIB:.0f} kept, {peak / MIB:.0f} peak"
    )
    assert kept == pytest.approx(weights, rel=0.1)
    assert peak <= weights + embedding


def test_transformers_loads_a_model_without_a_second_copy():
    folder = snapshot_download(GPT2, allow_patterns=["config.json", "model.safetensors"])
    kept, peak = measure_loading(shard_config(folder))
    print(f"gpt2: {kept / MIB:.0f} MiB kept, {peak / MIB:.0f} peak")
    weights, embedding = 4 * 124_439_808, 4 * 50257 * 768
    assert kept == pytest.approx(weights, rel=0.1)
    assert peak <= 1.1 * weights + embedding
