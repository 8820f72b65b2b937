from types import SimpleNamespace

import pytest

from tests.support.checkpoints import REAL_MODEL, REAL_REVISION
from tests.support.oracle import Oracle
from tests.support.server import Server


@pytest.fixture(scope="session")
def server():
    limits = {"max_total_tokens": 512, "max_batch_total_tokens": 4096, "max_new_tokens": 256}
    with Server(REAL_MODEL, revision=REAL_REVISION, dtype="float32", **limits) as server:
        yield server


@pytest.fixture(scope="session")
def oracle(real_model):
    return Oracle(real_model)


@pytest.fixture(scope="session")
def example(oracle):
    """A prompt, and how transformers goes on from it."""
    prompt, count = "The capital of France is", 8
    prompt_ids = oracle.tokenizer.encode(prompt)
    ids, _ = oracle.generate(prompt_ids, count)
    logprobs = oracle.logprobs_of(prompt_ids + ids)
    return SimpleNamespace(
        prompt=prompt,
        prompt_ids=prompt_ids,
        prompt_logprobs=logprobs[:-count],
        count=count,
        ids=ids,
        logprobs=logprobs[-count:],
        text=oracle.tokenizer.decode(ids),
    )
