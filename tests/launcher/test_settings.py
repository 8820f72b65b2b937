import logging

import pytest

from plimsoll_launcher.settings import read_settings
from plimsoll_proto.errors import StartError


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


def test_a_rust_log_filter():
    settings = read_settings({}, {"LOG_LEVEL": "text_generation_router=debug,WARN"})
    assert settings.logs.level == logging.WARNING


@pytest.mark.parametrize(
    ("flags", "environment", "complaint"),
    [
        ({"num_shard": "0"}, {}, "--num-shard is '0': it must be greater than or equal to 1"),
        ({}, {"PORT": "http"}, "PORT is 'http': it must be a valid integer"),
        ({"dtype": "int4"}, {}, "--dtype is 'int4': it must be 'auto', 'bfloat16'"),
        ({"swap_space": "4"}, {}, "--swap-space is '4': needs a unit, as in 4GiB"),
        ({"hostname": "example"}, {}, "--hostname is 'example': it must be an IP address"),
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
