"""`--draft-model-id` on real servers: it changes how soon tokens come, and nothing else."""

import json
import subprocess
from pathlib import Path

import pytest

from plimsoll_launcher.bench.target import Target
from plimsoll_launcher.bench.worst_case import WorstCaseOptions, send_worst_case
from tests.end_to_end.test_groups import node, ready
from tests.end_to_end.test_speculation import ACCEPTED, DRAFTED, OPTIONS, check_same, repetitive
from tests.support.checkpoints import (
    REAL_MODEL,
    REAL_REVISION,
    VOCAB_SIZE,
    edit_json,
    save_tiny_llama,
    save_tokenizer,
    sentencepiece_tokenizer,
)
from tests.support.hub import MODEL_ID, commit_of, serve_hub
from tests.support.quantized import save_quantized
from tests.support.questions import NOVEL, continue_answer
from tests.support.server import COMMAND, ForkedServer, Server, clean_environment, free_port, scored

SMALL = {"max_batch_total_tokens": 4096, "max_batch_prefill_tokens": 64}


def check_drafts_change_nothing(server, plain):
    bodies = [repetitive(seed, options) for seed, options in enumerate(OPTIONS.values())]
    # With a grammar, this one shares the others' steps without drafting.
    bodies.append(scored([5, 6], 40, guided_regex="[a-z ]{200}", ignore_eos=False))
    responses = [server.post("/v1/completions", **bodies[0])]
    responses += [response for _, response in server.post_all("/v1/completions", bodies[1:])]
    for body, response in zip(bodies, responses, strict=True):
        check_same(response, plain.post("/v1/completions", **body))
    assert server.metric(DRAFTED) > server.metric(ACCEPTED) > 200


@pytest.mark.parametrize("shards", [1, 2])
def test_outputs_are_the_same(tiny_model, tiny_server, shards):
    """On a CPU the draft is quantized as it loads, so it is not always right."""
    flags = SMALL | {"num_shard": shards, "draft_model_id": tiny_model}
    with ForkedServer(tiny_model, inject="always_drafting", **flags) as server:
        check_drafts_change_nothing(server, tiny_server)
        assert server.metric("plimsoll_draft_prefill_tokens_total") > 0


@pytest.mark.soak
def test_the_worst_case_drafts_and_is_survived(tiny_model):
    flags = SMALL | {"draft_model_id": tiny_model, "max_total_tokens": 400, "max_batch_size": 16}
    flags |= {"max_concurrent_requests": 12, "payload_limit": 100_000}
    with ForkedServer(tiny_model, inject="always_drafting", **flags) as server:
        options = WorstCaseOptions(VOCAB_SIZE, bodies_per_route=0)
        outcome = send_worst_case(Target.parse(server.url), options)
        assert (outcome.failures, outcome.statuses["a batch that drafts"][200]) == ({}, 8)
        assert server.metric(ACCEPTED) > 400


def test_warmup_on_gpus_agrees_though_one_shard_has_the_draft_model(tiny_model, tiny_server):
    flags = {"num_shard": 2, "draft_model_id": tiny_model, "max_total_tokens": 256}
    env = {"FAKE_GPU": json.dumps({"late_graphs": 12 * 2**20})}
    with ForkedServer(
        tiny_model,
        inject="fake_gpu",
        env=env,
        max_batch_prefill_tokens=32,
        **flags,
    ) as server:
        assert "did not fit in warmup's verification run" in server.log
        assert server.info["memory"]["draft"] > 0
        body = repetitive(0, {})
        check_same(*(each.post("/v1/completions", **body) for each in (server, tiny_server)))
        assert server.metric(DRAFTED) > 0


@pytest.mark.soak
def test_only_the_first_node_needs_the_draft_model(tiny_model, tiny_server, tmp_path):
    """The name is a relative path, and each server has a working folder of its own."""
    source = save_tiny_llama(tmp_path / "float", intermediate_size=96)
    draft = save_quantized(source, tmp_path / "gptq", group_size=24)
    port, options = free_port(), {"draft_model_id": "./draft", "inject": "always_drafting"}
    leader = node(tiny_model, port, 0, **options)
    leader.wait_for_log("Listening on")  # it then waits for its worker
    Path(leader.process.cwd(), "draft").symlink_to(draft)
    with ready(leader, node(tiny_model, port, 1, **options)):
        check_drafts_change_nothing(leader, tiny_server)


def test_a_draft_on_the_hub_is_downloaded_counted_and_tried(tiny_model, tmp_path):
    draft = save_tiny_llama(tmp_path / "draft", hidden_size=288, num_hidden_layers=4)
    with serve_hub(small=draft) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": "0"}
        env |= {"no_proxy": "127.0.0.1", "DRAFT_MODEL_ID": MODEL_ID, "DRAFT_REVISION": "small"}
        with Server(tiny_model, env=env, **SMALL) as server:
            info = server.info
            server.post("/v1/completions", **repetitive(0, {}))
            assert server.metric(DRAFTED) > 0
        command = COMMAND, "plan", "--json", "--model-id", tiny_model
        env = clean_environment() | {name: str(value) for name, value in env.items()}
        plan = json.loads(subprocess.check_output(command, env=env))
    described = info["draft_model_id"], info["draft_model_sha"], info["speculate"]
    assert described == (MODEL_ID, commit_of("small"), 8)
    assert plan["memory"]["draft"] == pytest.approx(info["memory"]["draft"], rel=0.2)


def another_tokenizer(folder):
    save_tokenizer(folder, sentencepiece_tokenizer())


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (another_tokenizer, "Its tokenizer is not the model's"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "safetensors"),
        (lambda each: edit_json(each / "config.json", max_position_embeddings=9), "9 positions"),
    ],
)
def test_a_draft_that_cannot_be_used_is_refused_before_the_models_weights_are_sought(
    tmp_path, spoil, complaint
):
    model, draft = (save_tiny_llama(tmp_path / name) for name in ("model", "draft"))
    (model / "model.safetensors").unlink()
    spoil(draft)
    failure = ForkedServer(model, draft_model_id=draft).failure()
    assert "--draft-model-id cannot be used" in failure
    assert complaint in failure


@pytest.mark.soak
def test_a_real_model_gives_the_same_text_and_accepts_most_of_a_real_draft():
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    flags = {"max_total_tokens": 1024, "max_batch_total_tokens": 4096}
    draft = {"draft_model_id": REAL_MODEL, "draft_revision": REAL_REVISION, "speculate": 2}
    with (
        ForkedServer(model, **flags) as plain,
        ForkedServer(model, inject="always_drafting", **draft, **flags) as drafting,
    ):
        for question in NOVEL:
            assert continue_answer(drafting, *question) == continue_answer(plain, *question)
        assert drafting.metric(ACCEPTED) > drafting.metric(DRAFTED) / 2
