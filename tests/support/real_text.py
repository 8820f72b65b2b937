"""A real model, and real text on which to measure what quantizing costs it."""

import math
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from tests.support.local_shard import request
from tests.support.ranks import run_on_ranks

# Chapters of Python's language reference.
_CHAPTERS = (
    "execmodel",
    "objects",
    "exceptions",
    "comparisons",
    "import",
    "function",
    "try",
    "class",
)


def download_360m():
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=patterns))


def reference_texts(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [tokenizer.encode(topics[name]).ids[:511] for name in _CHAPTERS]


def perplexity(folder, texts, options=None):
    requests = [request(text, 1, prompt_logprobs=True) for text in texts]
    sequences = run_on_ranks(folder, requests, options=options, dtype="bfloat16", step_tokens=128)
    logprobs = [each for sequence in sequences for each in sequence.prompt_logprobs.logprobs]
    return math.exp(-sum(logprobs) / len(logprobs))
