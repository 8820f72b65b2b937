import logging

import pytest

from plimsoll_launcher import reading
from plimsoll_launcher.manual import manual
from plimsoll_proto.errors import StartError
from tests.support.server import ROOT


def read_settings(flags, environment):
    return reading.read_settings(flags, environment).settings


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset():
    settings = read_settings({"port": "1"}, {"PORT": "2", "NUM_SHARD": " 3 ", "DTYPE": ""})
    assert (settings.port, settings.num_shard, settings.dtype) == (1, 3, "auto")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1.5GiB", 3 * 2**29),
        ("24Gi", 24 * 2**30),
        ("24GB", 24 * 10**9),
        ("24 g", 24 * 10**9),
        ("512Mi", 2**29),
        ("1610612736", 3 * 2**29),
    ],
)
def test_sizes(text, size):
    assert read_settings({}, {"MEMORY_LIMIT": text}).memory_limit == size


@pytest.mark.parametrize(("text", "value"), [("True", True), ("1", True), ("off", False)])
def test_switches(text, value):
    assert read_settings({}, {"JSON_OUTPUT": text}).json_output is value


def test_what_kubernetes_sets_is_not_taken_for_ours():
    environment = {"HOSTNAME": "pod-7d9f", "PORT": "tcp://10.0.0.1:80"}
    settings = read_settings({}, environment)
    assert (settings.hostname, settings.port) == ("127.0.0.1", 3000)
    assert read_settings({}, environment | {"KUBERNETES_SERVICE_HOST": "x"}).hostname == "0.0.0.0"


@pytest.mark.parametrize(
    ("text", "level"),
    [("hyper=debug,WARN", logging.WARNING), ("warn,text_generation_router=debug", logging.DEBUG)],
)
def test_a_rust_log_filter(text, level):
    assert read_settings({}, {"LOG_LEVEL": text}).logs.level == level


@pytest.mark.parametrize(
    ("flags", "environment", "complaint"),
    [
        ({"num_shard": "0"}, {}, "--num-shard is '0': it must be greater than or equal to 1"),
        ({}, {"PORT": "http"}, "PORT is 'http': it must be a valid integer"),
        ({"dtype": "int4"}, {}, "--dtype is 'int4': it must be 'auto', 'bfloat16'"),
        ({"swap_space": "4"}, {}, "--swap-space is '4': needs a unit, as in 4GiB"),
        ({"max_input_length": "5"}, {"MAX_INPUT_TOKENS": "5"}, "old name of --max-input-tokens"),
        ({}, {"TGI_WIGGLE_ROOM": "90"}, "TGI_WIGGLE_ROOM is '90': it must be less than or equal"),
        ({"node_index": "1"}, {}, r"--node-index \(1\) must be less than --num-nodes \(1\)"),
        ({"num_nodes": "2"}, {}, "Several nodes need --master-addr"),
        ({"num_nodes": "2", "master_addr": "a"}, {"GROUP_SECRET": "x"}, "need GROUP_SECRET"),
        ({}, {"TLS_KEY_PATH": __file__}, "needs both --tls-cert-path and --tls-key-path"),
        ({"tls_cert_path": "/none"}, {}, "--tls-cert-path is '/none'"),
        ({}, {"QUANTIZE": "fp8"}, "QUANTIZE is 'fp8': it must be 'gptq', 'marlin'"),
        ({"ngrok": True}, {}, "--ngrok asks for what Plimsoll does not have"),
        ({"cuda_graphs": "1,-2"}, {}, "--cuda-graphs is '1,-2': it must be batch sizes"),
        (
            {"max_input_tokens": "8", "max_total_tokens": "8"},
            {},
            r"--max-input-tokens \(8\) must be less than --max-total-tokens \(8\)",
        ),
    ],
)
def test_a_bad_value_is_named_with_its_source(flags, environment, complaint):
    with pytest.raises(StartError, match=complaint):
        read_settings(flags, environment)


def test_what_has_no_effect_is_warned_of_and_what_asks_for_nothing_is_let_through():
    environment = {"ATTENTION": "flashinfer", "NGROK": "false", "SPECULATE": "0", "HOSTNAME": "pod"}
    warnings = reading.read_settings({"usage_stats": "off"}, environment).warnings
    assert sorted(line.split()[0] for line in warnings) == [
        "--usage-stats",
        "ATTENTION",
        "HOSTNAME",
    ]


@pytest.mark.parametrize(
    ("given", "address"), [("tgi.example", "0.0.0.0"), ("localhost", "127.0.0.1"), ("[::]", "::")]
)
def test_a_name_in_the_flag_is_never_resolved(given, address):
    assert read_settings({"hostname": given}, {}).hostname == address


def test_old_spellings():
    environment = {"MAX_INPUT_LENGTH": "7", "USE_PREFIX_CACHING": "0", "HF_TOKEN": "a"}
    settings = read_settings({}, environment | {"HF_API_TOKEN": "b"})
    assert (settings.longest_input, settings.prefix_caching, settings.hub_token) == (7, False, "b")


def test_what_a_leader_worker_set_injects():
    group = {"LWS_LEADER_ADDRESS": "lead", "LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": "2"}
    settings = read_settings({}, group | {"GROUP_SECRET": "s" * 16})
    assert (settings.master_addr, settings.num_nodes, settings.node_index) == ("lead", 3, 2)
    alone = group | {"LWS_GROUP_SIZE": "1", "LWS_WORKER_INDEX": "0"}
    assert read_settings({}, alone).master_addr is None


def test_the_manual_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == manual(), "run `make docs`"
