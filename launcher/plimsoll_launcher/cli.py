"""The `plimsoll` command."""

import logging
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from plimsoll_launcher import serve as serving
from plimsoll_launcher.bench import (
    USUAL_CHAT_TIMEOUT,
    USUAL_TIME_LIMIT,
    USUAL_VOCAB_SIZE,
    BenchError,
)
from plimsoll_launcher.settings.help import GroupedCommand
from plimsoll_launcher.settings.parsing import read_settings
from plimsoll_launcher.settings.schema import (
    Settings,
    Topic,
    describe,
    flag,
    is_switch,
    metavar,
    spelling,
    variables,
)
from plimsoll_proto.errors import StartError
from plimsoll_proto.logs import configure_logging, flush_log

F = TypeVar("F", bound=Callable[..., None])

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
    "device",
    "num_shard",
    "dtype",
    "quantize",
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
    "disable_grammar_support",
)


def _option(name: str) -> Parameter:
    """Flags are taken as text, so that they and the variables are read by the same rules."""
    field, how = Settings.model_fields[name], spelling(name)
    kind: Any = bool if is_switch(name) else list[str]
    option = typer.Option(
        f"{flag(name)}/--no-{flag(name)[2:]}" if field.default is True else flag(name),
        *filter(None, [how.short_flag]),
        help=" ".join([describe(name), *(f"(${v})" for v in variables(name)[:1])]),
        metavar=metavar(name),
        show_default=False,
        hidden=how.topic in (Topic.IGNORED, Topic.REFUSED),
        rich_help_panel=how.topic.value,
    )
    annotation = Annotated[kind | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _takes_settings(names: Iterable[str]) -> Callable[[F], F]:
    """Give a command a flag for each of these settings, in place of its `**flags`."""

    def decorate(command: F) -> F:
        own = signature(command)
        parameters = [*list(own.parameters.values())[:-1], *map(_option, names)]
        command.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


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
@_takes_settings(name for name in Settings.model_fields if spelling(name).has_flag)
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
@_takes_settings(_PLAN_SETTINGS)
def plan(
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    **flags: Any,
) -> None:
    """Say whether a model will fit, and how many tokens. Needs no weights and no GPU.

    With --device cuda, --memory-limit is that of each GPU. The exit status is 1 if it does not fit.
    """
    # Imported here, so that a running launcher does not carry what only this command needs.
    from rich.console import Console

    from plimsoll_launcher.plan.command import make_plan
    from plimsoll_launcher.plan.display import show_plan

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.disable(logging.WARNING)
    # A plan listens on nothing, so a key or address that `serve` would refuse must not stop it.
    network = {
        key
        for name in Settings.model_fields
        if spelling(name).topic is Topic.NETWORK
        for key in (*variables(name), *spelling(name).with_model_name)
    }
    environment = {key: value for key, value in os.environ.items() if key not in network}
    result = make_plan(read_settings(flags, environment).settings)
    if as_json:
        print(result.to_json())
    else:
        show_plan(result, Console(highlight=False))
    raise typer.Exit(0 if result.fits else 1)


_SERVERS = partial(typer.Option, rich_help_panel="Servers")
_LOAD = partial(typer.Option, rich_help_panel="Load")
_REQUESTS = partial(typer.Option, rich_help_panel="Requests")
_NEIGHBOURS = partial(typer.Option, rich_help_panel="Neighbours")
_WORST_CASE = partial(typer.Option, rich_help_panel="Worst case")
_RESULTS = partial(typer.Option, rich_help_panel="Results")


@app.command(cls=GroupedCommand, short_help="Measure OpenAI-compatible servers side by side.")
def bench(
    urls: Annotated[list[str], typer.Argument(metavar="URL")],
    model: Annotated[
        str | None,
        _SERVERS(metavar="NAME", help="The model to ask for. Default: the first that is listed."),
    ] = None,
    api_key: Annotated[
        str | None,
        _SERVERS(metavar="KEY", help="The bearer token for every server.", envvar="API_KEY"),
    ] = None,
    workload: Annotated[
        list[str] | None,
        _LOAD(metavar="NAME,...", help="Any of single, chat, long and prefix. Default: all four."),
    ] = None,
    sweep: Annotated[
        str | None,
        _LOAD(metavar="N,N,...", help="Run chat, or --workload, with each number of clients."),
    ] = None,
    rounds: Annotated[
        int, _LOAD(metavar="N", min=1, help="Figures are medians of this many rounds.")
    ] = 3,
    time_limit: Annotated[
        float,
        _LOAD(metavar="SECONDS", min=0, help="Requests not finished in this total time fail."),
    ] = USUAL_TIME_LIMIT,
    temperature: Annotated[
        float, _REQUESTS(metavar="NUMBER", min=0, help="The sampling temperature. 0 is greedy.")
    ] = 0,
    top_p: Annotated[
        float,
        _REQUESTS(metavar="FRACTION", min=0, max=1, help="Nucleus sampling. Needs --temperature."),
    ] = 1,
    schema: Annotated[
        Path | None, _REQUESTS(metavar="PATH", help="Constrain outputs to this JSON schema.")
    ] = None,
    vocab_size: Annotated[
        int, _REQUESTS(metavar="N", min=32, help="Prompts are random token ids below this.")
    ] = USUAL_VOCAB_SIZE,
    neighbours: Annotated[
        bool,
        _NEIGHBOURS(
            "--neighbours",
            help="Time a short chat beside each bad neighbour. --workload names some of them.",
        ),
    ] = False,
    chat_timeout: Annotated[
        float, _NEIGHBOURS(metavar="SECONDS", min=0, help="A chat that takes longer has failed.")
    ] = USUAL_CHAT_TIMEOUT,
    worst_case: Annotated[
        bool, _WORST_CASE("--worst-case", help="Send one Plimsoll the costliest legal traffic.")
    ] = False,
    grpc: Annotated[
        str | None,
        _WORST_CASE(metavar="HOST:PORT", help="Its gRPC address, to cover the RPCs too. No TLS."),
    ] = None,
    seed: Annotated[
        int, _WORST_CASE(metavar="N", help="Chooses which fields of each route are grown.")
    ] = 0,
    json_file: Annotated[
        Path | None, _RESULTS("--json", metavar="PATH", help="Save all figures as JSON.")
    ] = None,
    plot: Annotated[
        Path | None, _RESULTS(metavar="PATH", help="Save a plot of throughput against latency.")
    ] = None,
) -> None:
    """Measure OpenAI-compatible servers side by side, or test a Plimsoll's promise.

    Give each server as URL or NAME=URL. The exit status is 1 if any request fails.
    """
    from plimsoll_launcher.bench import command
    from plimsoll_launcher.bench.neighbours import NeighbourOptions
    from plimsoll_launcher.bench.target import Target
    from plimsoll_launcher.bench.workloads import RequestOptions
    from plimsoll_launcher.bench.worst_case import WorstCaseOptions

    targets = [Target.parse(url, api_key) for url in urls]
    if top_p != 1 and not temperature:
        raise BenchError("--top-p needs a --temperature above 0.")
    options = RequestOptions(
        model, temperature, top_p, command.read_schema(schema) if schema else None, vocab_size
    )
    if (grpc or seed) and not worst_case:
        raise BenchError("--grpc and --seed need --worst-case.")
    if chat_timeout != USUAL_CHAT_TIMEOUT and not neighbours:
        raise BenchError("--chat-timeout needs --neighbours.")
    shapes_workloads = sweep or plot or temperature or schema
    if worst_case:
        if urls[1:] or neighbours or workload or model or shapes_workloads:
            raise BenchError(
                "--worst-case takes one URL, and only --grpc, --seed, --rounds, --api-key, "
                "--vocab-size, --time-limit and --json."
            )
        worst = WorstCaseOptions(vocab_size, time_limit, grpc, rounds, seed)
        passed = command.run_worst_case(targets[0], worst, json_file)
    elif neighbours:
        if shapes_workloads:
            raise BenchError("--neighbours takes no --sweep, --plot, --temperature or --schema.")
        chosen = command.choose_neighbours(workload or [])
        chats = NeighbourOptions(model, vocab_size, rounds, chat_timeout, time_limit)
        passed = command.run_neighbours(targets, chosen, chats, json_file)
    else:
        workloads = command.choose_workloads(workload or [], sweep)
        passed = command.run_workloads(
            targets, workloads, options, rounds, time_limit, json_file, plot
        )
    raise typer.Exit(0 if passed else 1)


def serve_main() -> None:
    _run(tgi_app)


def main(arguments: list[str] | None = None) -> None:
    _run(app, arguments)


def _run(command: typer.Typer, arguments: list[str] | None = None) -> None:
    try:
        command(arguments)
    except (StartError, BenchError) as error:
        flush_log()
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
