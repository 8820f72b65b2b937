"""A short benchmark. Its counts are checked, and none of its timings."""

import json

import pytest

from tests.compat.environments import program, run
from tests.support.checkpoints import REAL_MODEL

pytestmark = pytest.mark.compat
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 32, 12


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_a_benchmark_counts_what_the_server_did(server, real_model, oracle, tmp_path, route):
    served = server.metric("tgi_request_success")
    data = f"prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"
    run(
        *(program("benchmarks", "guidellm"), "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={server.url},request_format={route}"),
        *("--profile", "kind=concurrent,streams=4"),
        *("--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--tokenizer", f"kind=huggingface_auto,model={real_model}"),
        *("--data", f"kind=synthetic_text,{data}"),
        *("--output", "kind=json,path=report.json"),
        cwd=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = {"successful": REQUESTS, "errored": 0, "incomplete": 0, "total": REQUESTS}
    assert benchmark["metrics"]["request_totals"] == totals
    assert server.metric("tgi_request_success") - served == REQUESTS

    assert len(benchmark["requests"]["successful"]) == REQUESTS
    for request in benchmark["requests"]["successful"]:
        body = json.loads(request["request_args"])["body"]
        # It was not told the name, so this came from /v1/models.
        assert body["model"] == REAL_MODEL
        assert request["prompt_tokens"] == len(prompt_ids(oracle.tokenizer, body))
        assert request["output_tokens"] == OUTPUT_TOKENS
        assert request["output"]
        assert request["time_to_first_token_ms"] is not None
        assert request["inter_token_latency_ms"] is not None
    server.wait_until_idle()


def prompt_ids(tokenizer, body):
    if "prompt" in body:
        return tokenizer.encode(body["prompt"])
    (message,) = body["messages"]
    (part,) = message["content"]
    messages = [message | {"content": part["text"]}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
