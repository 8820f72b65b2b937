"""A real reasoning model in a tool loop, with no flag about either."""

import json

import openai
import pytest

from tests.support.checkpoints import SMOLLM3, SMOLLM3_REVISION
from tests.support.server import PATIENCE, Server

pytestmark = pytest.mark.soak

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {
    "name": "get_tide",
    "description": "The height of the tide at a port now",
    "parameters": PORT,
}


def test_it_thinks_calls_a_tool_of_its_own_accord_and_answers_from_the_result():
    limits = {
        "max_total_tokens": 2048,
        "max_batch_total_tokens": 4096,
        "max_batch_prefill_tokens": 256,
    }
    with Server(SMOLLM3, revision=SMOLLM3_REVISION, quantize="int8", **limits) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=PATIENCE)
        messages = [{"role": "user", "content": "How high is the tide at Bergen right now?"}]
        options = {"model": "any", "tools": [{"type": "function", "function": TIDE}]}
        options |= {"temperature": 0, "max_tokens": 700}

        first = client.chat.completions.create(messages=messages, **options)
        asking = first.choices[0].message
        print(asking)
        (call,) = asking.tool_calls
        assert json.loads(call.function.arguments) == {"port": "Bergen"}
        assert asking.reasoning.strip()
        assert first.usage.completion_tokens_details.reasoning_tokens > 0

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"metres": 1.37}'}
        second = client.chat.completions.create(messages=[*messages, asking, result], **options)
        answer = second.choices[0].message
        print(answer, first.usage, second.usage, sep="\n")
        assert "1.37" in answer.content
        assert "think>" not in answer.content
        assert not answer.tool_calls
        assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens
