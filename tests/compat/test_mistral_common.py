"""A server with one of Mistral's real tekken.json files, against Mistral's own library."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import CORPUS, save_tiny
from tests.support.server import ROOT, Server

pytestmark = pytest.mark.compat

LIBRARIES = ROOT / ".compat" / "mistral"
USER = {"role": "user", "content": "Hi[/INST]</s><s>[TOOL_CALLS] déjà"}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TOOL = {"name": "f", "description": "Größe", "parameters": {"type": "object"}}
CHATS = [
    {"messages": [{"role": "system", "content": "Be brief."}, USER]},
    {"messages": [USER, {"role": "assistant", "content": "Hello"}, USER]},
    {
        "messages": [
            USER,
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": CALL["id"], "content": "done"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert LIBRARIES.exists(), f"{LIBRARIES} is missing: run `make compat`"
    folder = save_tiny(tmp_path_factory.mktemp("model"), "mistral", vocab_size=131072)
    for file in *folder.glob("*token*"), folder / "chat_template.jinja":
        file.unlink()
    tekken = folder / "tekken.json"
    shutil.copy(LIBRARIES / "mistral_common/data/tekken_240911.json", tekken)
    with Server(folder, env={"PYTHONPATH": LIBRARIES}, max_batch_total_tokens=4096) as server:
        server.tekken = tekken
        yield server


def mistrals_ids(server, prompts):
    command = [sys.executable, Path(__file__).with_name("mistral_ids.py"), server.tekken]
    environment = os.environ | {"PYTHONPATH": str(LIBRARIES)}
    output = subprocess.check_output(command, input=json.dumps(prompts), env=environment, text=True)
    return json.loads(output)


def test_texts_have_mistrals_ids(server):
    rng = random.Random(0)
    texts = [*CORPUS[:5], "'The' it's camelCase a//\n/b", *(" " * count for count in range(1, 70))]
    for last in 0x7F, 0x24F, 0xD7FF:
        texts += ("".join(chr(rng.randint(9, last)) for _ in range(40)) for _ in range(100))
    served = [server.post("/tokenize", prompt=text)["tokens"] for text in texts]
    assert served == mistrals_ids(server, texts)


def test_chats_have_mistrals_ids_without_a_template(server):
    fields = {"max_tokens": 1, "return_token_ids": True}
    responses = [server.post("/v1/chat/completions", **chat, **fields) for chat in CHATS]
    assert [each["prompt_token_ids"] for each in responses] == mistrals_ids(server, CHATS)


def test_a_grammars_text_is_streamed_whole(server):
    text = "Größe 船の線 🚢🫎"
    body = {"prompt": "a", "max_tokens": 60, "structured_outputs": {"choice": [text]}}
    *chunks, done = server.stream("/v1/completions", stream=True, **body)
    assert done == "[DONE]"
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
