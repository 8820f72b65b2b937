"""TGI's remaining routes, tokenizing, and who may call."""

import httpx
import pytest

from tests.support.server import ForkedServer, greedy

USER = [{"role": "user", "content": "Größe 🚢"}]
FIVE = {"inputs": "Grain", "parameters": {"max_new_tokens": 5}}


def test_the_root_gives_a_list_and_repeats_the_prompt_unless_told_not_to(tiny_server):
    text = tiny_server.post("/generate", **FIVE)["generated_text"]
    assert tiny_server.post("/", **FIVE) == [{"generated_text": "Grain" + text}]
    parameters = FIVE["parameters"] | {"return_full_text": False}
    events = tiny_server.stream("/", inputs="Grain", parameters=parameters, stream=True)
    assert (len(events), events[-1]["generated_text"]) == (5, text)
    assert {tiny_server.http.get(path).status_code for path in ("/", "/ping", "/docs")} == {200}


def test_sagemaker_and_vertex_take_each_kind_of_body(tiny_server):
    chat = {"messages": USER, "max_tokens": 5, "temperature": 0}
    text = tiny_server.post("/generate", **FIVE)["generated_text"]
    (answer,) = tiny_server.post("/v1/chat/completions", **chat)["choices"]
    assert tiny_server.post("/invocations", **FIVE) == tiny_server.post("/", **FIVE)
    assert tiny_server.post("/invocations", **chat)["choices"] == [answer]
    assert tiny_server.stream("/invocations", **greedy("Grain", 5), stream=True)[-1] == "[DONE]"
    predictions = tiny_server.post("/vertex", instances=[FIVE, chat])["predictions"]
    assert predictions == [text, answer["message"]["content"]]
    assert tiny_server.http.post("/vertex", json={"instances": [FIVE, {}]}).status_code == 422
    tiny_server.wait_until_idle()


@pytest.mark.parametrize(
    "text", ["Größe of the 🚢 hull", "déjà vu, the water\n\n  mark. " * 2000], ids=["short", "long"]
)
def test_tokenize_in_both_shapes_beyond_the_context_too(tiny_server, tiny_oracle, text):
    expected = tiny_oracle.tokenizer(text, return_offsets_mapping=True)
    tokens, raw = tiny_server.post("/tokenize", inputs=text), text.encode()
    assert [token["id"] for token in tokens] == expected["input_ids"]
    assert [t["text"] for t in tokens] == [text[a:b] for a, b in expected["offset_mapping"]]
    assert all(raw[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)

    counted = tiny_server.post("/tokenize", prompt=text, add_special_tokens=False)
    assert counted == {
        "count": len(tokens) - 1,
        "max_model_len": 2048,
        "tokens": expected["input_ids"][1:],
    }
    assert tiny_server.post("/detokenize", tokens=counted["tokens"]) == {"prompt": text}
    assert tiny_server.http.post("/detokenize", json={"tokens": [500]}).status_code == 400


@pytest.mark.parametrize("model", ["tiny", "real"])
def test_rendered_chats_and_their_ids_equal_transformers(request, model):
    from transformers import AutoTokenizer

    server = request.getfixturevalue(f"{model}_server")
    tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue(f"{model}_model"))
    for messages in USER, [{"role": "system", "content": " {{ 7 }}\r\n"}, *USER]:
        response, options = (
            server.post("/chat_tokenize", messages=messages),
            {"add_generation_prompt": True},
        )
        assert response["templated_text"] == tokenizer.apply_chat_template(
            messages, tokenize=False, **options
        )
        ids = tokenizer.apply_chat_template(messages, return_dict=False, **options)
        assert [token["id"] for token in response["tokenize_response"]] == ids
    assert server.http.get("/tokenizer_info").json()["eos_token"] == tokenizer.eos_token


def test_no_web_page_may_call_by_default(tiny_server):
    origin = {"origin": "https://page.example"}
    preflight = tiny_server.http.options(
        "/generate", headers=origin | {"access-control-request-method": "POST"}
    )
    assert "access-control-allow-origin" not in preflight.headers
    form = tiny_server.http.post(
        "/generate",
        content='{"inputs": "x"}',
        headers=origin | {"content-type": "text/plain; a=json"},
    )
    assert form.status_code == 403


def test_the_key_origins_and_another_template(tiny_model, tmp_path):
    template = tmp_path / "tokenizer_config.json"
    template.write_text(
        '{"chat_template": "{{ eos_token }}{{ messages.__class__.__mro__ }}", "eos_token": "E"}'
    )
    variables = {"API_KEY": "Sesame", "CORS_ALLOW_ORIGIN": "https://a.example/, https://b.example"}
    flags = {"tokenizer_config_path": template, "disable_grammar_support": True}
    with ForkedServer(tiny_model, env=variables, max_batch_total_tokens=64, **flags) as server:
        for path in "/generate", "/", "/v1/completions", "/chat_tokenize", "/health/../generate":
            for wrong in "", "Bearer sesame", "Sesame", "Bearer é":
                headers = {b"authorization": wrong.encode()}
                assert server.http.post(path, json=FIVE, headers=headers).status_code == 401
        statuses = {
            p: httpx.get(server.url + p).status_code for p in ("/health", "/metrics", "/info")
        }
        assert statuses == {"/health": 200, "/metrics": 200, "/info": 401}

        asking = {"origin": "https://a.example", "access-control-request-method": "POST"}
        assert server.http.options("/generate", headers=asking).status_code == 200
        server.http.headers = {"authorization": "bearer Sesame", "origin": "https://b.example"}
        response = server.http.post("/generate", json=FIVE)
        assert response.headers["access-control-allow-origin"] == "https://b.example"
        assert response.status_code == 200

        escape = server.http.post("/chat_tokenize", json={"messages": USER})
        assert (escape.status_code, escape.json()["error_type"]) == (422, "template_error")
        assert "unsafe" in escape.text
        grammar = {"inputs": "x", "parameters": {"grammar": {"type": "regex", "value": "a"}}}
        assert "--disable-grammar-support" in server.http.post("/generate", json=grammar).text

        assert "Sesame" not in server.log
        for child in server.children():
            assert "Sesame" not in str([child.cmdline(), child.environ()])


def test_render_gives_the_tokens_that_a_request_would_be_served_with(tiny_server):
    chat = {"messages": [{"role": "user", "content": "Ahoy"}], "max_tokens": 1}
    served = tiny_server.post("/v1/chat/completions", **chat, return_token_ids=True)
    generated, expected = tiny_server.metric("tgi_request_count"), served["prompt_token_ids"]
    assert tiny_server.post("/v1/chat/completions/render", **chat) == {"token_ids": expected}
    assert tiny_server.post("/v1/responses/render", input="Ahoy") == {"token_ids": expected}
    rendered = tiny_server.post("/v1/completions/render", prompt=[[5, 6], [7]], stream=True)
    assert rendered == [{"token_ids": [5, 6]}, {"token_ids": [7]}]
    assert tiny_server.http.post("/v1/completions/render", json={"prompt": []}).status_code == 400
    assert tiny_server.metric("tgi_request_count") == generated
