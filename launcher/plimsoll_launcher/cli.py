"""The `plimsoll` command."""

import logging
import os
import sys
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import typer

from plimsoll_launcher import serve as serving
from plimsoll_launcher.batch import BatchError
from plimsoll_launcher.batch import cli as batch
from plimsoll_launcher.bench import BenchError
from plimsoll_launcher.bench.cli import bench
from plimsoll_launcher.settings import Settings, Topic, declaration, variables
from plimsoll_launcher.settings.help import GroupedCommand
from plimsoll_launcher.settings.options import takes_settings
from plimsoll_launcher.settings.parsing import ParsedSettings, read_settings
from plimsoll_proto.errors import StartError
from plimsoll_proto.logs import configure_logging, flush_log

_CONTEXT = {"max_content_width": 120}
_new_app = partial(
    typer.Typer,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings=_CONTEXT,
)
app = _new_app(
    help="A server for large language models that, once ready, does not run out of memory.",
    no_args_is_help=True,
)
# `text-generation-launcher`, which is `plimsoll serve` under TGI's name.
tgi_app = _new_app()

_PLAN_SETTINGS = (
    "model_id",
    "revision",
    "draft_model_id",
    "draft_revision",
    "device",
    "num_shard",
    "dtype",
    "quantize",
    "kv_cache_dtype",
    "rope_scaling",
    "rope_factor",
    "trust_remote_code",
    "memory_limit",
    "swap_space",
    "max_total_tokens",
    "max_input_tokens",
    "max_batch_total_tokens",
    "max_batch_prefill_tokens",
    "max_batch_size",
    "max_concurrent_requests",
    "payload_limit",
    "api_keys_file",
    "disable_grammar_support",
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"plimsoll {version('plimsoll')}")
        raise typer.Exit


@app.callback()
def _top_level(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@tgi_app.command(cls=GroupedCommand, context_settings=_CONTEXT)
@app.command(cls=GroupedCommand)
@takes_settings(name for name in Settings.model_fields if declaration(name).has_flag)
def serve(**flags: Any) -> None:
    """Serve a model.

    Each flag can also be set with the environment variable shown after it.
    """
    settings, warnings = read_settings(flags, os.environ)
    configure_logging("launcher", settings.logs)
    for warning in warnings:
        logging.warning(warning)
    raise typer.Exit(serving.serve(settings))


@app.command(cls=GroupedCommand)
@takes_settings(_PLAN_SETTINGS)
def plan(
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    **flags: Any,
) -> None:
    """Estimate whether a model fits, and its KV cache size.

    It needs no weights and no GPU. With --device cuda, --memory-limit is the memory of each GPU.
    The exit status is 1 if the model does not fit.
    """
    # Imported here, to keep these modules out of the memory of `plimsoll serve`.
    from rich.console import Console

    from plimsoll_launcher.plan.command import make_plan
    from plimsoll_launcher.plan.display import show_plan

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.disable(logging.WARNING)
    # `plan` opens no port, so an invalid API key or address must not make it fail.
    network = {
        key
        for name in Settings.model_fields
        if declaration(name).topic is Topic.NETWORK
        for key in (*variables(name), *declaration(name).with_model_name)
    }
    environment = {key: value for key, value in os.environ.items() if key not in network}
    result = make_plan(read_settings(flags, environment).settings)
    if as_json:
        print(result.to_json())
    else:
        show_plan(result, Console(highlight=False))
    raise typer.Exit(0 if result.fits else 1)


app.command(cls=GroupedCommand, short_help="Measure OpenAI-compatible servers side by side.")(bench)


def _parse_serve(arguments: list[str], environment: Mapping[str, str]) -> ParsedSettings:
    context = typer.main.get_command(tgi_app).make_context("plimsoll serve", arguments)
    return read_settings(context.params, environment)


app.command(cls=GroupedCommand, context_settings=batch.CONTEXT)(batch.batch_command(_parse_serve))


def serve_main() -> None:
    _run(tgi_app)


def main(arguments: list[str] | None = None) -> None:
    _run(app, arguments)


def _run(command: typer.Typer, arguments: list[str] | None = None) -> None:
    try:
        command(arguments)
    except (StartError, BenchError, BatchError) as error:
        flush_log()
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
