"""Real models: their error, what quantizing costs them, and the memory that loading takes."""

import gc
import math
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from plimsoll_proto.sizes import MIB
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.model import ModelOptions
from tests.support.checkpoints import GPT2, SMOLLM3, SMOLLM3_REVISION
from tests.support.local_shard import request, shard_config
from tests.support.oracle import Oracle
from tests.support.quantized import save_quantized
from tests.support.ranks import measure_loading, run_on_ranks

pytestmark = pytest.mark.soak

INT8 = ModelOptions(quantize="int8")
# Chapters of Python's language reference.
CHAPTERS = "execmodel", "objects", "exceptions", "comparisons", "import", "function", "try", "class"


@pytest.fixture(scope="module")
def folder():
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=patterns))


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


def test_int8_has_a_perplexity_within_a_hundredth_of_bfloat16(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.encode(topics[name])[:511] for name in CHAPTERS]

    def perplexity(options):
        requests = [request(text, 1, prompt_logprobs=True) for text in texts]
        sequences = run_on_ranks(
            folder, requests, options=options, dtype="bfloat16", step_tokens=128
        )
        logprobs = [each for sequence in sequences for each in sequence.prompt_logprobs.logprobs]
        return math.exp(-sum(logprobs) / len(logprobs))

    exact, rounded = perplexity(None), perplexity(INT8)
    print(f"{sum(map(len, texts))} tokens: bfloat16 {exact:.3f}, int8 {rounded:.3f}")
    assert exact != rounded == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("form", ["bfloat16", "int8", "gptq", "awq"])
def test_loading_takes_the_weights_and_at_most_the_largest_tensor_more(folder, tmp_path, form):
    if form in ("gptq", "awq"):
        folder = save_quantized(folder, tmp_path / form, form, group_size=64)
    model = read_spec(folder, INT8 if form == "int8" else None)
    config = shard_config(folder, dtype="bfloat16", spec=model)
    kept, peak = measure_loading(config)
    embedding = 2 * model.vocab_size * model.vocabulary.hidden_size
    layers = 361_821_120 - embedding // 2
    weights = embedding + layers * {"bfloat16": 2, "int8": 1}.get(form, 0.5 + 5 / 64)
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
