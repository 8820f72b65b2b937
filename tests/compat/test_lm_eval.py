"""lm-eval gives the server the scores that it gives transformers, both in float32."""

import json
from types import SimpleNamespace

import pytest

from tests.compat.environments import HERE, program, run
from tests.support.oracle import TOLERANCE

pytestmark = pytest.mark.compat
TASKS = HERE / "lm_eval_tasks"
NAMES = "choice", "perplexity", "answer"


def evaluate(folder, back_end, **arguments):
    run(
        *(program("benchmarks", "lm-eval"), "run", "--model", back_end, "--device", "cpu"),
        *("--model_args", ",".join(f"{name}={value}" for name, value in arguments.items())),
        *("--tasks", ",".join(str(TASKS / f"{name}.yaml") for name in NAMES), "--batch_size", 4),
        *("--log_samples", "--output_path", folder),
        # The tasks name their data by relative paths.
        cwd=TASKS,
        env={"HF_DATASETS_CACHE": str(folder / "cache")},
    )
    (report,) = folder.glob("*/results_*.json")
    scores = {
        f"{task} {metric.partition(',')[0]}": value
        for task, results in json.loads(report.read_text())["results"].items()
        for metric, value in results.items()
        if "," in metric and "stderr" not in metric
    }
    responses = {}
    for name in NAMES:
        (log,) = folder.glob(f"*/samples_{name}_*.jsonl")
        samples = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda s: s["doc_id"])
        assert len(samples) == len((TASKS / f"{name}.jsonl").read_bytes().splitlines())
        responses[name] = [response for sample in samples for (response,) in sample["resps"]]
    return SimpleNamespace(
        scores=scores,
        logprobs=[float(logprob) for logprob, _ in responses["choice"]]
        + [float(logprob) for logprob in responses["perplexity"]],
        is_greedy=[is_greedy for _, is_greedy in responses["choice"]],
        texts=responses["answer"],
    )


@pytest.fixture(scope="module")
def expected(real_model, tmp_path_factory):
    return evaluate(tmp_path_factory.mktemp("hf"), "hf", pretrained=real_model, dtype="float32")


# `remote` has the server tokenize too.
@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_scores_and_samples_equal_those_of_its_hf_back_end(
    server, real_model, expected, tmp_path, tokenizer
):
    found = evaluate(
        tmp_path,
        "local-completions",
        model=real_model,
        base_url=f"{server.url}/v1/completions",
        tokenizer_backend=tokenizer,
        max_length=server.info["max_total_tokens"],
        # A retry would hide a failed call.
        max_retries=1,
    )
    for name, score in expected.scores.items():
        print(f"{name:28} hf {score:<12.6f} Plimsoll {found.scores[name]:.6f}")
    gaps = [abs(a - b) for a, b in zip(found.logprobs, expected.logprobs, strict=True)]
    print(f"largest difference in {len(gaps)} summed logprobs: {max(gaps):.1e}")

    assert found.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)
    assert found.is_greedy == expected.is_greedy
    assert found.texts == expected.texts
    assert found.scores == pytest.approx(expected.scores, rel=1e-4)

    # Agreement would mean little if every sample were right, or every sample wrong.
    assert len(set(expected.is_greedy)) == 2
    assert 0 < expected.scores["choice acc"] < 1
    assert 0 < expected.scores["answer exact_match"] < 1
