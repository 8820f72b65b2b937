"""Serves a model on its tuned kernels and on their torch definitions, and compares the two.

Each request allows one token, so both servers compute the same sequences whatever the rounding.
"""

import base64
import io
import random
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean
from typing import Any

from PIL import Image

from plimsoll_launcher.bench.workloads import random_prompt
from plimsoll_launcher.gpu_check import models
from plimsoll_launcher.gpu_check.models import Model
from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_launcher.gpu_check.server import call, serving
from plimsoll_launcher.gpu_check.stage import Setup, SkippedError
from plimsoll_launcher.gpu_check.traffic import TOLERATED_ERROR

Body = dict[str, Any]
# The requests of a round are sent together.
Rounds = Sequence[Sequence[Body]]
# For each request, the logprobs of `_SCORED_TOKENS` at each place of its output.
Scores = list[list[float]]

_SCORED_TOKENS = list(range(100, 132))
# The kernels round activations to FP8, and plain torch does not.
_FP8_TOLERATED_ERROR = 0.15
_ADAPTER_RANKS = 16, 40


def check_model(
    create_model: Callable[[Scale], Model], flags: Sequence[str], setup: Setup
) -> Iterator[str]:
    model, rounds = create_model(setup.scale), _text_rounds(setup.scale)
    if "vision_config" in model.config:
        rounds.append(list(_chats_with_images(setup.scale)))
    yield from _compare(setup, model, flags, rounds)


def check_long_context(setup: Setup) -> Iterator[str]:
    scale = setup.scale
    model = models.llama(scale).changed(max_position_embeddings=scale.long_context)
    prompt = random_prompt(scale.long_context - _output_tokens(scale), scale.vocab_size)
    flags = "--max-total-tokens", str(scale.long_context)
    yield from _compare(setup, model, flags, [[_completion(scale, prompt)]])


def check_adapters(setup: Setup) -> Iterator[str]:
    from plimsoll_launcher.gpu_check.weights import write_adapter  # loading torch takes seconds

    scale, model = setup.scale, models.llama(setup.scale)
    folders = {
        f"rank-{rank}": write_adapter(setup.scratch / f"rank-{rank}", model, rank)
        for rank in _ADAPTER_RANKS
    }
    adapters = ",".join(f"{name}={folder}" for name, folder in folders.items())
    body = _completion(scale, random_prompt(scale.step_tokens // 2, scale.vocab_size))
    rounds = [[body, *(body | {"model": name} for name in folders)]]
    flags = "--lora-adapters", adapters, "--quantize", "int4"
    base, *adapted = yield from _compare(setup, model, flags, rounds)
    change = min(_difference(base, each) for each in adapted)
    assert change > 2 * TOLERATED_ERROR, f"an adapter moves the logprobs by only {change:.3f}"


def _compare(
    setup: Setup, model: Model, flags: Sequence[str], rounds: Rounds
) -> Generator[str, None, Scores]:
    if setup.settings.kernels == "reference":
        raise SkippedError("PLIMSOLL_KERNELS=reference turns the tuned kernels off.")
    scores, seconds = [], []
    # Plain torch takes sequences one by one, so its warmup would be slow with a wide batch.
    widest = str(max(map(len, rounds)))
    for kernels in ("auto",), ("reference", "--max-batch-size", widest):
        with serving(setup, model, *flags, "--kernels", *kernels) as url:
            began = time.perf_counter()
            with ThreadPoolExecutor() as threads:
                scores.append(
                    [x for each in rounds for x in threads.map(partial(_score, url), each)]
                )
            seconds.append(time.perf_counter() - began)
    errors = list(map(_difference, *scores))
    yield (
        f"logprobs differ by {fmean(errors):.4f}. The requests took {seconds[0]:.2f} s, "
        f"and {seconds[1]:.2f} s in plain torch"
    )
    worst = max(errors)
    tolerated = _FP8_TOLERATED_ERROR if model.format == "fp8" else TOLERATED_ERROR
    assert worst < tolerated, f"request {errors.index(worst)} is off by {worst:.3f}"
    return scores[0]


def _text_rounds(scale: Scale) -> list[list[Body]]:
    """A prompt that takes several steps, and then others that begin with it, in one batch."""
    prompt = random_prompt(min(3 * scale.step_tokens, scale.context // 2), scale.vocab_size)
    prompts = [prompt + random_prompt(count, scale.vocab_size) for count in (1, 9)]
    prompts.append(random_prompt(3, scale.vocab_size))
    return [[_completion(scale, prompt)], [_completion(scale, each) for each in prompts]]


def _chats_with_images(scale: Scale) -> Iterator[Body]:
    for height, width in (2, 3), (max(1, scale.step_tokens // 64), 16):  # in tokens
        size = 32 * width, 32 * height
        image = Image.frombytes("RGB", size, random.randbytes(3 * size[0] * size[1]))
        image.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "is"}]
        yield _options(scale) | {"messages": [{"role": "user", "content": parts}], "logprobs": True}


def _completion(scale: Scale, prompt: list[int]) -> Body:
    return _options(scale) | {"prompt": prompt, "logprobs": 1}


def _options(scale: Scale) -> Body:
    return {
        "max_tokens": _output_tokens(scale),
        "allowed_token_ids": [random.choice(_SCORED_TOKENS)],
        "logprob_token_ids": _SCORED_TOKENS,
        "return_tokens_as_token_ids": True,
    }


def _output_tokens(scale: Scale) -> int:
    """At the full scale, they reach the end of a block."""
    return min(40, scale.context // 24)


def _score(url: str, body: Body) -> list[float]:
    is_chat = "messages" in body
    (choice,) = call(f"{url}/v1/{'chat/' * is_chat}completions", body)["choices"]
    if is_chat:
        return [
            x["logprob"] for each in choice["logprobs"]["content"] for x in each["top_logprobs"]
        ]
    return [value for each in choice["logprobs"]["top_logprobs"] for value in each.values()]


def _difference(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))
