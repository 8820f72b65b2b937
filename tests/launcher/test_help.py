"""`--help` is grouped by topic, says what each flag takes, and shows no Python."""

import re
import subprocess

import pytest
from typer.testing import CliRunner

from plimsoll_launcher import cli
from plimsoll_launcher.settings import Settings, Topic, declaration, flag
from tests.support.server import COMMAND

HIDDEN = Topic.IGNORED, Topic.REFUSED


def help_of(*command, columns=80):
    result = CliRunner().invoke(cli.app, [*command, "--help"], terminal_width=columns)
    assert result.exit_code == 0
    return result.stdout


def sections_of(text):
    """Each title, and the lines under it that name a flag."""
    parts = re.split(r"^([A-Z].*):$", text, flags=re.MULTILINE)[1:]
    return {
        title: re.findall(r"^  (-.*)", body, re.MULTILINE)
        for title, body in zip(parts[::2], parts[1::2], strict=True)
    }


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("command", [(), ("serve",), ("plan",), ("bench",), ("batch",)])
def test_help_is_plain_text_that_fits_and_shows_no_types(command, columns):
    text = help_of(*command, columns=columns)
    assert text.isascii()
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= columns
    assert not re.search(r"<\w|\b(TEXT|INTEGER|FLOAT|BOOLEAN|VALUE|None)\b|[a-z]\.\.\.", text)


def test_every_flag_of_serve_is_under_its_topic():
    sections = sections_of(help_of("serve"))
    assert list(sections) == [*(t.value for t in Topic if t not in HIDDEN), "Other options"]
    for name in Settings.model_fields:
        declared = declaration(name)
        titles = [
            title for title, lines in sections.items() if flag(name) in " ".join(lines).split()
        ]
        assert titles == (
            [declared.topic.value] if declared.has_flag and declared.topic not in HIDDEN else []
        )


def test_bench_is_grouped():
    sections = sections_of(help_of("bench"))
    assert list(sections) == [
        "Servers",
        "Load",
        "Requests",
        "Neighbours",
        "Worst case",
        "Results",
        "Other options",
    ]
    assert sections["Other options"] == ["--help"]


def test_a_flag_shows_what_it_takes():
    flags = [line for lines in sections_of(help_of("serve")).values() for line in lines]
    assert {
        "--max-total-tokens N",
        "--memory-limit SIZE",
        "--step-timeout SECONDS",
        "--tls-cert-path PATH",
        "--device auto|cpu|cuda",
        "--sharded true|false",
        "-p, --port PORT",
        "--json-output",
        "--prefix-caching / --no-prefix-caching",
    } <= set(flags)


def test_tgis_command_has_the_same_help_under_its_own_name():
    command = [COMMAND.with_name("text-generation-launcher"), "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert text.startswith("Usage: text-generation-launcher [OPTIONS]\n")
    assert sections_of(text) == sections_of(help_of("serve"))
