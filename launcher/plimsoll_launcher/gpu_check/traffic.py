"""What is checked through a server."""

from statistics import fmean
from typing import NamedTuple

from plimsoll_launcher.bench.target import Target, metric_values
from plimsoll_launcher.bench.workloads import random_prompt
from plimsoll_launcher.bench.worst_case import WorstCaseOptions, send_worst_case
from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_launcher.gpu_check.server import call, fetch
from plimsoll_proto.sizes import format_size

# Rounding moves a logprob of these weights by about 0.01, and any mistake by about 1.
TOLERATED_ERROR = 0.05
_LEAST_FULLNESS = 0.9


class Output(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


def decode(url: str, scale: Scale, new_tokens: int = 0, temperature: float = 1) -> list[Output]:
    outputs, length = [], min(40, scale.context // 32)
    for batch in scale.compared_batches:
        prompts = [random_prompt(length + row, scale.vocab_size) for row in range(batch)]
        body = {
            "prompt": prompts,
            "max_tokens": new_tokens or length,
            "temperature": temperature,
            "ignore_eos": True,
            "logprobs": 0,
            "return_tokens_as_token_ids": True,
        }
        for choice in call(f"{url}/v1/completions", body)["choices"]:
            scores = choice["logprobs"]
            tokens = [int(token.removeprefix("token_id:")) for token in scores["tokens"]]
            outputs.append(Output(prompts[choice["index"]], tokens, scores["token_logprobs"]))
    return outputs


def score_as_prompts(url: str, outputs: list[Output]) -> list[Output]:
    """The same tokens, with the logprobs that they get as part of a prompt."""
    scored = []
    for prompt, tokens, _ in outputs:
        body = {"prompt": prompt + tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
        scores = call(f"{url}/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
        scored.append(Output(prompt, tokens, scores[len(prompt) :]))
    return scored


def compare_with_prompts(url: str, outputs: list[Output]) -> str:
    errors = [
        fmean(abs(a - b) for a, b in zip(one.logprobs, other.logprobs, strict=True))
        for one, other in zip(outputs, score_as_prompts(url, outputs), strict=True)
    ]
    assert max(errors) < TOLERATED_ERROR, f"an output's logprobs are off by {max(errors):.3f}"
    return f"logprobs differ by {fmean(errors):.4f}"


def check_drafts(url: str) -> str:
    """The draft model is the model itself, so only rounding can make a draft wrong."""
    metrics = fetch(f"{url}/metrics").decode()
    drafted, accepted = (
        sum(metric_values(metrics, f"plimsoll_{name}_tokens_total"))
        for name in ("drafted", "accepted")
    )
    line = f"{accepted:g} of {drafted:g} drafted tokens were accepted"
    assert accepted > drafted / 2, line
    return line


def check_memory(url: str, scale: Scale) -> str:
    info = call(f"{url}/info")
    limit = info["memory_limit"]
    # Generated bodies cost the host's memory, and this check is about the card's.
    options = WorstCaseOptions(scale.vocab_size, scale.worst_case_seconds, bodies_per_route=0)
    outcome = send_worst_case(Target.parse(url), options)
    assert not outcome.failures, f"the worst traffic failed: {outcome.failures}"
    assert outcome.least_headroom is not None, "the server reported no headroom"
    used = limit - outcome.least_headroom
    margin = info["memory"]["margin"]
    assert used > _LEAST_FULLNESS * (limit - margin), f"only {format_size(used)} was in use"
    return (
        f"a pool of {info['max_batch_total_tokens']:,} tokens, and never less than "
        f"{format_size(outcome.least_headroom)} free of {format_size(limit)}"
    )
