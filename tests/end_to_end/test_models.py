"""Checkpoints of other kinds on real servers, inside the memory promise."""

import json
import shutil
import subprocess

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from plimsoll_launcher.bench.costly_requests import CostlyRequests
from plimsoll_proto.sizes import MIB
from plimsoll_shard.spec.families import FAMILIES
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    GPT2,
    VOCAB_SIZE,
    edit_json,
    edit_tensors,
    save_sentencepiece,
    save_tiny,
)
from tests.support.formats import save_format
from tests.support.hub import MODEL_ID, commit_of, serve_hub
from tests.support.memory_watch import MemoryWatch
from tests.support.oracle import Oracle, random_prompt
from tests.support.quantized import save_quantized
from tests.support.server import (
    COMMAND,
    ROOT,
    ForkedServer,
    Server,
    clean_environment,
    greedy,
    injection,
    scored,
    tokens_and_logprobs,
)


def plan(model, inject=None, **flags):
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    command = [COMMAND, "plan", "--json", "--model-id", model, *arguments]
    return json.loads(subprocess.check_output(command, env=clean_environment() | injection(inject)))


def check_peak(watch, info):
    """These requests are small, so they leave alone what is set aside for large ones."""
    peak, allowed = watch.stop(), info["memory_limit"] - info["memory"]["requests"]
    print(f"{peak / MIB:.0f} MiB of {allowed / MIB:.0f}", info["memory"])
    assert peak < allowed


def check_plan(planned, info):
    print(planned["memory"])
    pool = info["memory"]["pool"]
    assert planned["memory"]["pool"] == pytest.approx(pool, abs=0.05 * info["memory_limit"])


def test_a_family_that_only_the_tests_define_is_sized_and_served_on_two_shards(tmp_path):
    assert "arcee" not in FAMILIES
    assert len((ROOT / "tests/support/injected/arcee_family.py").read_text().splitlines()) < 60
    sizes = {"intermediate_size": 1000, "num_attention_heads": 6, "num_key_value_heads": 2}
    folder = save_tiny(tmp_path, "arcee", **sizes)
    flags = {"inject": "arcee_family", "num_shard": 2, "max_batch_total_tokens": 2048}

    # On CPUs, `plan` adds up the shards.
    true_bytes = sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    assert plan(folder, **flags)["memory"]["weights"] == pytest.approx(true_bytes, rel=0.01)

    prompts = [random_prompt(length, VOCAB_SIZE) for length in (1, 33, 150)]
    with ForkedServer(folder, max_batch_prefill_tokens=64, max_batch_size=8, **flags) as server:
        assert len(server.children("plimsoll_shard")) == 2
        replies = server.post_all("/v1/completions", [scored(prompt, 8) for prompt in prompts])
    oracle, unsquared = Oracle(folder), Oracle(folder, hidden_act="relu")
    for prompt, (_, reply) in zip(prompts, replies, strict=True):
        oracle.check_greedy(prompt, *tokens_and_logprobs(reply))
        with pytest.raises(AssertionError):
            unsquared.check_greedy(prompt, *tokens_and_logprobs(reply))


def test_gemma_3_is_served_on_two_shards_from_a_checkpoint_that_also_takes_images(tmp_path):
    save_tiny(tmp_path, "gemma3", sliding_window=40, sliding_window_pattern=2)
    oracle, prompt = Oracle(tmp_path), random_prompt(200, VOCAB_SIZE)
    flags = {"max_batch_prefill_tokens": 64, "max_batch_size": 8, "max_batch_total_tokens": 2048}
    with ForkedServer(tmp_path, num_shard=2, **flags) as server:
        for cached in 0, 192:
            reply = server.post("/v1/completions", **scored(prompt, 8))
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            oracle.check_greedy(prompt, *tokens_and_logprobs(reply))
        server.wait_until_idle()


@pytest.mark.parametrize("kernels", ["auto", pytest.param("reference", marks=pytest.mark.soak)])
def test_a_mixtral_that_sends_every_token_to_the_same_experts_takes_a_prompt_at_the_very_limit(
    tmp_path, kernels
):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256}
    sizes = {"hidden_size": 32, "intermediate_size": 8192, "max_position_embeddings": 2**17}
    save_tiny(tmp_path, "mixtral", num_local_experts=8, **heads, **sizes)
    routers = [f"model.layers.{layer}.block_sparse_moe.gate.weight" for layer in (0, 1)]
    edit_tensors(tmp_path, {name: torch.zeros(8, 32) for name in routers})
    flags = {"num_shard": 2, "max_batch_prefill_tokens": 1024, "max_concurrent_requests": 16}
    planned = plan(tmp_path, **flags)["memory"]
    room = {"auto": 128, "reference": 288}[kernels] * MIB  # plain torch needs more scratch
    limit = sum(planned.values()) - planned["pool"] - planned["margin"] + room

    server = Server(tmp_path, memory_limit=limit, kernels=kernels, **flags)
    watch = MemoryWatch(server.process)
    with server:
        info = server.info
        longest = info["max_input_tokens"]
        assert 1024 < longest == info["max_batch_total_tokens"] - 1, "memory sets the limit"
        body = CostlyRequests(info, VOCAB_SIZE).every_option(longest, 1)
        assert server.post("/v1/completions", **body)["usage"]["total_tokens"] == longest + 1
        body["prompt"].append(5)
        assert server.http.post("/v1/completions", json=body).status_code == 400
        for seed in range(3):
            server.post("/v1/completions", **greedy(random_prompt(50, VOCAB_SIZE, seed), 4))
        server.wait_until_idle()
    check_peak(watch, info)


@pytest.mark.soak
def test_gpt2_runs_through_transformers():
    folder = snapshot_download(GPT2, allow_patterns=["model.safetensors", "config.json", "tok*"])
    flags = {"memory_limit": "1.5GiB", "max_batch_prefill_tokens": 128, "max_batch_size": 16}
    server = Server(GPT2, **flags)
    watch = MemoryWatch(server.process)
    with server:
        info, oracle = server.info, Oracle(folder)
        assert "gpt2 is not one of Plimsoll's own families" in server.log
        assert info["max_total_tokens"] == 1024
        prompts = [oracle.tokenizer.encode("A ship's hull is marked"), random_prompt(200, 50257)]
        replies = server.post_all("/v1/completions", [scored(prompt, 6) for prompt in prompts])
        for prompt, (_, reply) in zip(prompts, replies, strict=True):
            oracle.check_greedy(prompt, *tokens_and_logprobs(reply))
    check_peak(watch, info)
    check_plan(plan(GPT2, **flags), info)


def test_a_fallback_model_stays_inside_the_limit_through_steps_of_every_size(tmp_path):
    """torch would keep code for each size of bfloat16 matmul that it has seen."""
    save_tiny(tmp_path, "gemma2", head_dim=16, hidden_size=144, intermediate_size=512)
    flags = {"dtype": "bfloat16", "max_batch_prefill_tokens": 128, "max_batch_size": 16}
    server = Server(tmp_path, memory_limit="900MiB", max_concurrent_requests=16, **flags)
    watch = MemoryWatch(server.process)
    with server:
        info = server.info
        for length in [*range(1, 129), info["max_input_tokens"]]:
            body = CostlyRequests(info, VOCAB_SIZE).every_option(length, 1)
            server.post("/v1/completions", **body)
    check_peak(watch, info)


def test_an_old_checkpoint_in_a_read_only_folder(tmp_path):
    """Pickled GPTQ weights, a sentencepiece model alone, and a context that a flag stretches."""
    sizes = {"intermediate_size": 160, "max_position_embeddings": 64}
    source, twin = save_tiny(tmp_path / "source", "llama", **sizes), tmp_path / "twin"
    folder = save_quantized(source, tmp_path / "model", group_size=32, reorders=True, twin=twin)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    for name in "model.safetensors", "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink()
    pieces = save_sentencepiece(folder)
    assert (folder / "chat_template.jinja").read_text() == CHAT_TEMPLATE
    edit_json(twin / "config.json", rope_parameters={"rope_type": "linear", "factor": 2.0})
    folder.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}

    flags = {"allow_pickled_weights": True, "rope_factor": 2, "max_batch_total_tokens": 512}
    with Server(folder, env={"HF_HUB_OFFLINE": 1}, **flags) as server:
        assert server.info["max_total_tokens"] == 128
        text = "Grain, timber, coal and iron ore were weighed. " * 4
        reply = server.post("/v1/completions", **scored(text, 4))
        Oracle(twin).check_greedy([1, *pieces.encode(text)], *tokens_and_logprobs(reply))
        chat = {"messages": [{"role": "user", "content": "Hello"}]}
        templated = server.post("/chat_tokenize", **chat)["templated_text"]
        assert templated == "<s>user: Hello</s>\nassistant:"
    assert before == {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    folder.chmod(0o755)


def test_a_modelopt_checkpoint_with_an_8_bit_cache(tmp_path):
    shape = {"hidden_size": 288, "intermediate_size": 96, "initializer_range": 0.1}
    source, twin = save_tiny(tmp_path / "source", "llama", **shape), tmp_path / "twin"
    folder, prompt = save_format(source, tmp_path / "model", "nvfp4", twin), random_prompt(40, 400)
    flags, pools, errors = {"dtype": "float16", "max_batch_total_tokens": 2048}, [], []
    for cache in "auto", "fp8_e4m3fn":
        with ForkedServer(folder, kv_cache_dtype=cache, **flags) as server:
            pools.append(server.info["memory"]["pool"])
            reply = server.post("/v1/completions", **scored(prompt, 1))
            (token,), (logprob,) = tokens_and_logprobs(reply)
            errors.append(abs(logprob - Oracle(twin).logprobs_of([*prompt, token])[-1]))
            assert ("no scales for an FP8 KV cache" in server.log) == (cache != "auto")
    assert errors[0] < min(0.01, errors[1])
    assert errors[1] < 0.5
    assert pools[0] / pools[1] >= 1.9


@pytest.mark.soak
def test_a_download_starts_only_for_a_model_that_can_be_served(tiny_model, tmp_path):
    mamba = shutil.copytree(tiny_model, tmp_path / "mamba")
    (mamba / "config.json").write_text('{"model_type": "mamba"}')
    with serve_hub(token="granted", main=mamba, llama=tiny_model) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "home", "no_proxy": "127.0.0.1"}
        assert "is gated" in Server(MODEL_ID, env=env).failure()
        env["HF_TOKEN"] = "granted"
        assert "mamba model cannot be served: it has state" in Server(MODEL_ID, env=env).failure()
        assert "model.safetensors" not in hub.downloads
        for more in {}, {"HF_HUB_OFFLINE": 1}:
            with Server(MODEL_ID, env=env | more, revision="llama", memory_limit="1GiB") as server:
                assert server.info["model_sha"] == commit_of("llama")
