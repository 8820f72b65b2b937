"""What clients of vLLM, llama.cpp and LM Studio read and send."""

from importlib.metadata import version

import pytest

USER = [{"role": "user", "content": "Fresh water"}]
# A route, its prompt, its token limit, and its name for the count of output tokens.
ROUTES = [
    ("/v1/completions", {"prompt": "Fresh water"}, "max_tokens", "completion_tokens"),
    ("/v1/chat/completions", {"messages": USER}, "max_tokens", "completion_tokens"),
    ("/v1/chat/completions", {"messages": USER}, "max_completion_tokens", "completion_tokens"),
    ("/v1/responses", {"input": USER}, "max_output_tokens", "output_tokens"),
    ("/v1/messages", {"messages": USER}, "max_tokens", "output_tokens"),
]
each_route = pytest.mark.parametrize(("path", "prompt", "limit", "count"), ROUTES)


def test_the_version_and_the_context(tiny_server):
    assert tiny_server.http.get("/version").json() == {"version": version("plimsoll")}
    (model,) = tiny_server.http.get("/v1/models").json()["data"]
    assert model["max_model_len"] == 2048


@each_route
def test_a_limit_of_minus_one_is_the_rest_of_the_context(tiny_server, path, prompt, limit, count):
    long = "the water " * 3000
    body = {key: long if key == "prompt" else [{"role": "user", "content": long}] for key in prompt}
    body |= {"truncate_prompt_tokens": 2048 - 30, "ignore_eos": True}
    assert tiny_server.post(path, **body | {limit: -1})["usage"][count] == 30
    refusal = tiny_server.http.post(path, json=prompt | {limit: -2})
    assert (refusal.status_code, f"`{limit}`" in refusal.text) == (400, True)


@each_route
def test_a_top_p_of_zero_is_greedy(tiny_server, path, prompt, limit, count):
    def output(**options):
        response = tiny_server.post(path, **prompt | {limit: 12} | options)
        content = response["output"][0] if "output" in response else response
        return content.get("choices") or content["content"]

    greedy = output(temperature=0)
    assert output(temperature=2, top_p=0) == greedy != output(temperature=2, seed=1)


@pytest.mark.parametrize("parameters", [{"top_p": 0}, {"max_new_tokens": -1}])
def test_tgis_routes_keep_tgis_rules(tiny_server, parameters):
    body = {"inputs": "Fresh water", "parameters": parameters}
    assert tiny_server.http.post("/generate", json=body).status_code == 422
