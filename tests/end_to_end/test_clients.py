"""Unmodified clients, against the real model."""

import json
import subprocess

import huggingface_hub
import openai
import pydantic
import pytest

from tests.support.server import COMMAND, ForkedServer

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Place(pydantic.BaseModel, extra="forbid"):
    city: str = pydantic.Field(max_length=20)
    is_capital: bool


@pytest.fixture(scope="module")
def hub(real_server):
    return huggingface_hub.InferenceClient(real_server.url, provider="hf-inference")


@pytest.fixture(scope="module")
def client(real_server):
    return openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="none", max_retries=0)


def test_huggingface_hub_text_generation(hub):
    prompt, options = "The capital of France is", {"max_new_tokens": 8, "return_full_text": False}
    text = hub.text_generation(prompt, **options)
    assert "Paris" in text
    assert "".join(hub.text_generation(prompt, stream=True, **options)) == text
    detailed = hub.text_generation(prompt, details=True, decoder_input_details=True, **options)
    assert "".join(token.text for token in detailed.details.prefill) == prompt

    grammar = {"type": "json", "value": Place.model_json_schema()}
    Place.model_validate_json(hub.text_generation(prompt, grammar=grammar, return_full_text=False))
    with pytest.raises(huggingface_hub.errors.ValidationError, match=r"`parameters\.top_p`"):
        hub.text_generation(prompt, top_p=2)
    assert hub.health_check()
    assert hub.get_endpoint_info()["max_total_tokens"] == 2048


def test_huggingface_hub_chat(hub):
    text = hub.chat_completion(QUESTION, temperature=0, max_tokens=20).choices[0].message.content
    assert "Paris" in text
    chunks = hub.chat_completion(QUESTION, temperature=0, max_tokens=20, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    shape = {
        "type": "json_schema",
        "json_schema": {"name": "p", "schema": Place.model_json_schema()},
    }
    response = hub.chat_completion(QUESTION, seed=0, response_format=shape)
    Place.model_validate_json(response.choices[0].message.content)


def test_openai_completions_and_chat(client):
    (model,) = client.models.list()
    options = {"model": model.id, "temperature": 0, "max_tokens": 12}
    completion = client.completions.create(prompt="The capital of France is", logprobs=2, **options)
    assert "".join(completion.choices[0].logprobs.tokens) == completion.choices[0].text
    with client.chat.completions.stream(
        messages=QUESTION, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.get_final_completion()
    again = client.chat.completions.create(messages=QUESTION, **options)
    assert "Paris" in streamed.choices[0].message.content == again.choices[0].message.content
    assert again.usage.prompt_tokens_details.cached_tokens == 32

    parsed = client.chat.completions.parse(
        model="any", messages=QUESTION, response_format=Place, seed=0
    )
    assert isinstance(parsed.choices[0].message.parsed, Place)
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="any", messages=QUESTION, n=99)
    assert caught.value.param == "n"


def test_openai_tools_there_and_back(client):
    tools = [openai.pydantic_function_tool(Place, name="weather", description="The weather there")]
    options = {"model": "any", "tools": tools, "temperature": 0, "max_tokens": 60}
    with client.chat.completions.stream(
        messages=WEATHER, tool_choice="required", **options
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    (choice,) = client.chat.completions.create(
        messages=WEATHER, tool_choice="required", **options
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert Place.model_validate_json(call.function.arguments) == streamed.function.parsed_arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"sky": "snow"})}
    messages = [*WEATHER, choice.message, result]
    answer = client.chat.completions.create(messages=messages, tool_choice="none", **options)
    assert answer.choices[0].message.content


# Most of its thousands of requests set no length. With no default, each fills the context.
@pytest.mark.parametrize(
    "defaults", [{"max_new_tokens": 3}, pytest.param({}, marks=pytest.mark.soak)], ids=str
)
def test_schemathesis_finds_no_server_error_and_no_response_unlike_the_description(
    tiny_model, tmp_path, defaults
):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance"
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    flags = {"max_total_tokens": 48, "max_batch_total_tokens": 4096, "generation_config": tmp_path}
    with ForkedServer(tiny_model, **flags) as server:
        run = subprocess.run(
            [
                COMMAND.with_name("schemathesis"),
                *("run", f"{server.url}/api-doc/openapi.json", "--checks", checks),
                *("--seed", "1", "--max-examples", "30", "--phases", "coverage,fuzzing"),
                *("--generation-database", "none", "--suppress-health-check", "all"),
                # These take the bodies of other routes, so they are left to the soak run.
                *(("--exclude-path-regex", "/render$") if defaults else ()),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout
        assert server.metric("tgi_request_success") > 100
        server.wait_until_idle()
