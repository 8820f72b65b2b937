import json
import logging
import re
import shlex
import subprocess

import pytest
from typer.testing import CliRunner

from plimsoll_launcher import cli
from plimsoll_launcher.cuda_driver import Gpu
from plimsoll_launcher.plan.command import make_plan
from plimsoll_launcher.plan.machine import choose_machine
from plimsoll_launcher.plan.settings import read_plan_settings
from plimsoll_launcher.settings.parsing import read_settings
from plimsoll_proto.sizes import GIB
from plimsoll_shard.kernels.cpu._kernels import instruction_sets
from tests.support.server import COMMAND, clean_environment

LLAMA_3_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
PARAMETERS = 70_553_706_496
JSON_KEYS = {
    *("model_id", "device", "dtype", "num_shard", "memory_limit", "memory_limit_source", "fits"),
    *("memory", "max_batch_total_tokens", "max_total_tokens", "model_max_tokens"),
    *("fewest_shards", "note", "fallback"),
    *("fewest_shards_for_full_context", "conversation_tokens", "conversations", "max_batch_size"),
}


@pytest.fixture
def plan(tmp_path):
    def run(flags, **changes):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B | changes))
        command = [COMMAND, "plan", "--model-id", tmp_path, *flags.split()]
        return subprocess.run(command, env=clean_environment(), capture_output=True, text=True)

    return run


def test_a_model_that_fits_on_gpus_with_a_shorter_context(plan):
    result = plan("--device cuda --num-shard 2 --memory-limit 80GiB --json")
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["fits"], answer["fewest_shards"]) == (0, True, 2)
    assert answer["memory"]["weights"] == pytest.approx(PARAMETERS, rel=1e-3)  # half, of 2 bytes
    per_token = 80 * 4 * 128 * 2 * 2
    tokens = answer["max_batch_total_tokens"]
    assert tokens == pytest.approx(answer["memory"]["pool"] / per_token, rel=1e-3)
    assert tokens == answer["max_total_tokens"] < 131072
    assert sum(answer["memory"].values()) == pytest.approx(80 * GIB, rel=1e-3)
    assert "estimate" in answer["note"]


def test_a_model_of_no_family_is_said_to_take_the_fallback(plan):
    flags = "--device cuda --num-shard 4 --memory-limit 24GiB --quantize int8"
    said = " ".join(plan(flags, model_type="olmo2", num_hidden_layers=8).stdout.split())
    assert "It fits" in said
    assert "This model takes the fallback" in said
    assert "fallback" not in plan(flags).stdout


def test_a_model_that_does_not_fit_is_drawn_with_the_shards_it_needs(plan):
    result = plan("--device cuda --num-shard 4 --memory-limit 24GiB")
    assert result.returncode == 1
    for phrase in "weights", "█", "It does not fit", "Fewest shards that fit: 7", "estimate":
        assert phrase in result.stdout


def test_more_shards_do_not_help_on_a_cpu(plan):
    answer = json.loads(plan("--memory-limit 64GiB --json").stdout)
    assert (answer["fits"], answer["fewest_shards"], answer["note"]) == (False, None, None)


MIXTRAL_8X7B = {
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_local_experts": 8,
    "vocab_size": 32000,
}
UNCOMPRESSED = "--memory-limit 256GiB --json --kernels portable"
VOCABULARY = 2 * 128256 * 8192
GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}


@pytest.mark.parametrize(
    ("flags", "changes", "weights"),
    [
        ("", MIXTRAL_8X7B, 2 * 46_702_792_704),
        ("--quantize eetq", {}, PARAMETERS + VOCABULARY),
        # Half of the vocabulary's weights are the LM head, in 8 bits with a scale for each 32.
        ("", GPTQ, (PARAMETERS - VOCABULARY) * (0.5 + 3 / 128) + VOCABULARY / 2 * (3 + 2 / 32)),
    ],
)
def test_experts_and_quantized_weights_are_counted(plan, flags, changes, weights):
    answer = json.loads(plan(f"{UNCOMPRESSED} {flags}", **changes).stdout)
    assert answer["memory"]["weights"] == pytest.approx(weights, rel=1e-3)


@pytest.mark.skipif(instruction_sets() == ["portable"], reason="those kernels do not compress")
@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 12.3), ("float16", 16)])
def test_a_cpu_holds_bfloat16_in_about_12_bits(plan, dtype, bits):
    answer = json.loads(plan(f"--memory-limit 256GiB --json --dtype {dtype}").stdout)
    assert 8 * answer["memory"]["weights"] / PARAMETERS == pytest.approx(bits, abs=0.1)


def test_windows_give_a_longer_context_and_the_text_counts_its_sequences(plan):
    flags = "--device cuda --num-shard 2 --memory-limit 80GiB"
    without = json.loads(plan(f"{flags} --json").stdout)
    mistral = {"model_type": "mistral", "sliding_window": 4096}
    answer = json.loads(plan(f"{flags} --json", **mistral).stdout)
    assert answer.keys() == without.keys() == JSON_KEYS
    assert without["max_total_tokens"] < answer["max_total_tokens"] == 131072
    count = re.search(
        r"Conversations of 131,072 tokens that fit at once: (\d+)", plan(flags, **mistral).stdout
    )
    # Each holds a window and a block, and one of them a step's tokens more.
    fitting = (without["max_batch_total_tokens"] - 2048) // (4096 + 32)
    assert int(count[1]) == pytest.approx(fitting, abs=1)


def test_a_modelopt_checkpoint_is_not_planned_as_unquantized(plan, tmp_path):
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    answer = json.loads(plan(UNCOMPRESSED).stdout)
    assert answer["memory"]["weights"] == pytest.approx(PARAMETERS + VOCABULARY, rel=1e-3)


def test_an_8_bit_cache_holds_nearly_twice_the_tokens(plan):
    flags = "--device cuda --num-shard 4 --memory-limit 80GiB --json --kv-cache-dtype"
    plain, halved = (json.loads(plan(f"{flags} {name}").stdout) for name in ("bfloat16", "FP8"))
    assert 1.99 < halved["max_batch_total_tokens"] / plain["max_batch_total_tokens"] < 2.01
    assert (
        "--kv-cache-dtype is float16, but the model runs in bf" in plan(f"{flags} float16").stderr
    )


def test_the_plan_counts_the_type_that_would_be_served(tmp_path, monkeypatch):
    config = {"model_type": "gemma2", "num_hidden_layers": 2, "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = {"model_id": str(tmp_path), "device": "cuda", "memory_limit": "16GiB"}

    def plan_on(*gpus):
        monkeypatch.setattr("plimsoll_launcher.plan.machine.visible_gpus", lambda: list(gpus))
        return make_plan(read_settings(flags, {}).settings)

    anywhere, on_a_t4 = plan_on(), plan_on(Gpu("Tesla T4", 16 * GIB, 7.5))
    assert (anywhere.dtype, on_a_t4.dtype) == ("bfloat16", "float32")
    assert on_a_t4.memory["weights"] == 2 * anywhere.memory["weights"]
    assert "--dtype float32" in anywhere.note


def test_a_gpu_needs_its_memory_given(plan):
    result = plan("--device cuda")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--memory-limit 24GiB" in result.stderr


def test_it_says_how_much_room_a_recurrent_state_takes(plan):
    """Qwen3.5's defaults: 60 layers keep 2.1 MiB each, and 20 keep 8 KiB for each token."""
    flags, hybrid = "--device cuda --memory-limit 400GiB", {"model_type": "qwen3_5_text"}
    found = re.search(r"state takes the room of ([\d,]+) tokens", plan(flags, **hybrid).stdout)
    state = 4 * (32 * 128 * 128 + 3 * 8192)
    assert int(found[1].replace(",", "")) == pytest.approx(60 * state / (20 * 8192), rel=0.05)
    assert "recurrent state" not in plan(flags).stdout


def test_a_draft_model_is_counted_and_on_a_cpu_is_quantized(plan, tmp_path):
    (draft := tmp_path / "draft").mkdir()
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    shape |= {"num_attention_heads": 32, "tie_word_embeddings": True}  # Llama-3.2-1B
    (draft / "config.json").write_text(json.dumps(LLAMA_3_70B | shape))
    embedding, layers, cache_slot = 128256 * 2048, 973_078_528, 2048 * 16 * 2 * 8 * 64 * 2

    def planned(flags):
        return json.loads(plan(f"{flags} --json").stdout)

    gpus = "--device cuda --num-shard 4 --memory-limit 80GiB"
    without, on_gpus = planned(gpus), planned(f"{gpus} --draft-model-id {draft}")
    least = 2 * (embedding + layers) + 16 * cache_slot
    assert least < on_gpus["memory"]["draft"] < 1.1 * least
    assert on_gpus["max_batch_total_tokens"] < without["max_batch_total_tokens"]
    on_cpu = planned(f"--memory-limit 200GiB --draft-model-id {draft}")["memory"]["draft"]
    assert embedding + layers + 8 * cache_slot < on_cpu < 2 * (embedding + layers)


def planned(folder, *words, env=None):
    """In this process, which is several times quicker."""
    (folder / "config.json").write_text(json.dumps(LLAMA_3_70B))
    arguments = ["plan", *shlex.split(" ".join(words).replace("MODEL", str(folder)))]
    environment = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | (env or {})
    try:
        result = CliRunner().invoke(cli.app, arguments, env=environment, catch_exceptions=False)
    finally:
        logging.disable(logging.NOTSET)
    return json.loads(result.stdout) if "--json" in arguments else " ".join(result.stdout.split())


ON_GPUS = "--device cuda --memory-limit 80GiB"


def test_the_fewest_shards_for_the_full_context_are_the_first_that_give_it(tmp_path):
    def on(count, *others):
        return planned(tmp_path, f"MODEL -tp {count} --json", ON_GPUS, *others)

    answer = on(2, "--max-model-len 4K")
    count = answer["fewest_shards_for_full_context"]
    assert count > answer["fewest_shards"]
    assert on(count - 1)["max_total_tokens"] < on(count)["max_total_tokens"] == 131072
    assert f"full context: {count}." in planned(tmp_path, "MODEL", ON_GPUS)


def test_it_counts_the_conversations_of_a_given_length(tmp_path):
    line = f"MODEL -tp 4 --max-model-len 32K {ON_GPUS}"
    answer = planned(tmp_path, line, "--json --conversation-tokens 4096")
    assert answer["conversations"] == answer["max_batch_total_tokens"] // 4096 > 100
    assert planned(tmp_path, line, "--json")["conversations"] == answer["conversations"] // 8
    assert "Of those, 256 run at a time" in planned(tmp_path, line, "--conversation-tokens 512")
    assert "at once: none, since" in planned(tmp_path, line, "--conversation-tokens 32769")


def test_a_line_for_vllm_or_tgi_is_planned_without_its_files_keys_or_nodes(tmp_path):
    ours = "--model-id MODEL --num-shard 4 --max-total-tokens 32768 --max-batch-size 64"
    theirs = [
        "MODEL -tp 4 --max-model-len 32K --max-num-seqs 64 --host elsewhere.invalid --api-key '' "
        "--ssl-certfile /none --chat-template /none.jinja --nnodes 2 --tool-call-parser hermes",
        f"{ours} --hostname 0.0.0.0 -p 80 --json-output --tokenizer-config-path /none -e",
    ]
    expected = planned(tmp_path, ours, ON_GPUS, "--json")
    assert [planned(tmp_path, line, ON_GPUS, "--json") for line in theirs] == [expected] * 2


@pytest.mark.parametrize(
    "flags",
    [
        "--max-num-batched-tokens 8K",
        "--max-num-queued-reqs 8192",
        "--payload-limit 50MB",
        "--swap-space 1GiB",
    ],
)
def test_what_takes_memory_on_the_line_is_counted(tmp_path, flags):
    def memory(*others):
        return planned(tmp_path, "MODEL --memory-limit 256GiB --json", *others)["memory"]

    assert memory(flags)["pool"] < memory()["pool"]


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        ({"api_keys_file": "/none"}, {}),
        ({"tls_client_ca_cert_path": "/none"}, {}),
        ({}, {"API_KEYS_FILE": "/none"}),
        ({}, {"TLS_CLIENT_CA_CERT_PATH": "/none"}),
    ],
)
def test_named_callers_are_planned_for_without_their_files(flags, environment):
    assert read_plan_settings(flags, environment, {}).caps.has_named_callers
    assert not read_plan_settings({"api_key": ["key"]}, {}, {}).caps.has_named_callers


def test_tls_on_the_http_port_is_planned_for_without_its_files():
    given = [({"http_tls": True}, {}), ({}, {"HTTP_TLS": "True"}), ({}, {"HTTP_TLS": "false"})]
    assert [read_plan_settings(*each, {}).caps.http_tls for each in given] == [True, True, False]


@pytest.mark.parametrize(
    ("flags", "shards"),
    [({}, 1), ({"num_nodes": 4}, 4), ({"num_nodes": 2, "num_shard": 8}, 8), ({"sharded": True}, 2)],
)
def test_it_plans_for_as_few_shards_as_serve_could_start(flags, shards):
    settings = read_plan_settings(flags | {"device": "cuda", "memory_limit": "4GiB"}, {}, {})
    assert choose_machine(settings).shard_count == shards


def test_a_memory_fraction_caps_the_share_of_each_gpu(tmp_path):
    line = "MODEL -tp 4 --gpu-memory-utilization 0.5 --memory-limit 80GiB"
    assert planned(tmp_path, line, "--device cuda --json")["memory_limit"] == 40 * GIB
    assert "give --device cuda" in planned(tmp_path, line)


def test_no_graphs_take_no_memory(tmp_path):
    line = f"MODEL -tp 4 --json {ON_GPUS}"
    usual, eager = (planned(tmp_path, line, flag)["memory"] for flag in ("", "--enforce-eager"))
    assert (eager["graphs"], eager["pool"] > usual["pool"]) == (0, True)


def test_without_a_limit_it_plans_for_this_machines_gpus_as_serve_would_use_them(
    tmp_path, monkeypatch
):
    gpus = [Gpu("H100", 80 * GIB, 9)] * 4
    monkeypatch.setattr("plimsoll_launcher.plan.machine.visible_gpus", lambda: gpus)
    answer = planned(tmp_path, "--model-id MODEL --json")
    assert answer["memory_limit_source"] == "the H100"
    assert answer["memory"] == planned(tmp_path, "MODEL -tp 4 --json", ON_GPUS)["memory"]
    assert planned(tmp_path, "MODEL --json")["num_shard"] == 1
