"""Tool loops of two turns by the SDKs that agents are written with, given only a URL and a key."""

import json

import pytest

from tests.compat.environments import drive
from tests.support.scripted import reply, scripted_server

pytestmark = pytest.mark.compat
streamed_and_not = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])

MODEL, KEY = "forecaster", "a-key-for-agents"
# Each of these would otherwise send traces, or download a table.
NO_CALLS_HOME = {
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
}

REASONING = ["Two cities.\nI need the weather of each.", "Both are wet."]
CALLS = [{"city": "Tromsø", "days": 3}, {"city": "Lima", "days": 1}]
RESULTS = ["18 mm of rain in Tromsø", "4 mm of rain in Lima"]
FIRST_REPLY = reply(reasoning=REASONING[0], calls=[("get_weather", call) for call in CALLS])
ANSWER = "Yes, in both: 18 mm in Tromsø.\n\nTake an umbrella."
FORECAST = {"wet_cities": ["Tromsø", "Lima"], "needs_umbrella": True}

ROUTES = {
    "openai": ["chat", "responses"],
    "anthropic": ["messages", "tool_runner"],
    "openai_agents": ["responses", "chat"],
    "pydantic_ai": ["openai", "openai-chat", "vllm", "anthropic"],
    "langchain": ["chat", "responses", "responses_with_summary", "messages"],
    "litellm": ["openai", "openai/responses", "hosted_vllm", "anthropic"],
}
EVERY_ROUTE = [(sdk, route) for sdk, routes in ROUTES.items() for route in routes]
# These read only what OpenAI itself sends: a summary of the reasoning, if they ask for one.
HIDES_REASONING = {
    ("langchain", "chat"),
    ("langchain", "responses"),
    ("litellm", "openai/responses"),
}
# The Agents SDK sends `reasoning_content` back only to a model with DeepSeek in its name.
DROPS_REASONING = {("langchain", "chat"), ("openai_agents", "chat")}
# For a model that they do not know, these ask for a structured answer as the call of a tool.
ANSWER_TOOLS = {"pydantic_ai": "final_result", "langchain": "Forecast"}
# LiteLLM forces such a call from the first turn on, so no other tool could run.
STRUCTURED_ROUTES = [route for route in EVERY_ROUTE if route != ("litellm", "anthropic")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    with scripted_server(folder, served_model_name=MODEL, api_key=KEY) as server:
        yield server


def run_loop(server, sdk, route, last_reply, **options):
    """Check what every loop has in common, and return the driver's report."""
    server.says(FIRST_REPLY, last_reply)
    env = NO_CALLS_HOME | {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": KEY}
    for name in "OPENAI_BASE_URL", "VLLM_BASE_URL", "HOSTED_VLLM_API_BASE":
        env[name] = f"{server.url}/v1"
    env |= dict.fromkeys(["OPENAI_API_KEY", "VLLM_API_KEY", "HOSTED_VLLM_API_KEY"], KEY)
    options |= {"route": route, "model": MODEL}
    report = drive("run_agent", sdk, options, environment="agents", env=env)

    assert report["refused_hosts"] == []
    # Some SDKs run the calls of one reply at the same time.
    assert report["calls"] in (CALLS, CALLS[::-1])
    first, second = server.prompts()
    assert '"name": "get_weather"' in first
    assert "<s>system\nYou are a forecaster." in first
    assert first.endswith("<s>user\nWill it rain in Tromsø or in Lima?</s><s>assistant\n")
    assert report["reasoning"] == ([] if (sdk, route) in HIDES_REASONING else REASONING)
    sent_back = FIRST_REPLY
    if (sdk, route) in DROPS_REASONING:
        sent_back = sent_back.partition("</think>\n\n")[2]
    results = "".join(f"<s>tool\n{result}</s>" for result in RESULTS)
    # So the prefix cache has all of the first turn.
    assert second == f"{first}{sent_back}</s>{results}<s>assistant\n"
    return report


@streamed_and_not
@pytest.mark.parametrize(("sdk", "route"), EVERY_ROUTE)
def test_a_tool_loop(server, sdk, route, is_streamed):
    last_reply = reply(ANSWER, REASONING[1])
    report = run_loop(server, sdk, route, last_reply, is_streamed=is_streamed, is_structured=False)
    assert report["answer"] == ANSWER
    if is_streamed:
        assert "".join(report["pieces"]) == ANSWER
        assert len(report["pieces"]) > 1


@streamed_and_not
@pytest.mark.parametrize(("sdk", "route"), STRUCTURED_ROUTES)
def test_a_tool_loop_with_a_structured_answer(server, sdk, route, is_streamed):
    if sdk in ANSWER_TOOLS:
        last_reply = reply(reasoning=REASONING[1], calls=[(ANSWER_TOOLS[sdk], FORECAST)])
    else:
        last_reply = reply(json.dumps(FORECAST, ensure_ascii=False), REASONING[1])
    report = run_loop(server, sdk, route, last_reply, is_streamed=is_streamed, is_structured=True)
    assert report["answer"] == FORECAST
