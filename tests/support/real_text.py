"""A real model, and real text on which to measure what quantizing costs it."""

import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from plimsoll_launcher.gpu_check.batches import batch_of
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.memory.pool import Pool
from plimsoll_shard.models.loading import load_model
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.workspace import logit_rows
from tests.support.local_shard import request, shard_config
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


@torch.inference_mode()
def distributions(folder, texts, options=None, dtype="bfloat16"):
    """The logprobs of the whole vocabulary after each token, which no API returns."""
    spec, context = read_spec(folder, options), max(map(len, texts))
    device = open_device(shard_config(folder, dtype, step_tokens=context, spec=spec))
    model = load_model(folder, spec, device.create_kernels(), Group(device.place))
    (layout,) = spec.page_layouts(1, dtype)
    pages = layout.table_bytes(1, context) // 4
    pool = Pool(layout, device.allocate(pages * layout.page_bytes), 1, context)
    pool.entries.copy_(torch.arange(pages))
    logits = torch.empty(sum(map(len, texts)), spec.vocab_size)
    for text, out in zip(texts, logits.split(list(map(len, texts))), strict=True):
        batch = batch_of([(0, 0, len(text))], device.place)
        hidden = model(batch._replace(token_ids=torch.tensor(text).int(), caches=pool.caches))
        for rows, part in zip(
            hidden.split(logit_rows(on_gpu=False)), out.split(logit_rows(on_gpu=False)), strict=True
        ):
            model.logits(rows, part)
    return logits.log_softmax(1)


def divergence(exact, rounded):
    """The mean KL divergence, in nats."""
    return float((exact.exp() * (exact - rounded)).sum(1).mean())


def perplexity(folder, texts, options=None):
    requests = [request(text, 1, prompt_logprobs=True) for text in texts]
    sequences = run_on_ranks(folder, requests, options=options, dtype="bfloat16", step_tokens=128)
    logprobs = [each for sequence in sequences for each in sequence.prompt_logprobs.logprobs]
    return math.exp(-sum(logprobs) / len(logprobs))
