"""The flags of `plimsoll batch`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from plimsoll_launcher.batch import DEFAULT_RETRY_TIMEOUT
from plimsoll_launcher.settings.parsing import ParsedSettings

# Turns a command line of `plimsoll serve`, and an environment, into settings.
ServeParser = Callable[[list[str], Mapping[str, str]], ParsedSettings]
CONTEXT = {"ignore_unknown_options": True, "allow_extra_args": True}

_SERVER = partial(typer.Option, rich_help_panel="Server")
_REQUESTS = partial(typer.Option, rich_help_panel="Defaults for lines that do not set their own")


def batch_command(parse_serve: ServeParser) -> Callable[..., None]:
    def batch(
        context: typer.Context,
        input_path: Annotated[Path, typer.Argument(metavar="INPUT")],
        output_path: Annotated[Path, typer.Argument(metavar="OUTPUT")],
        url: Annotated[
            str | None,
            _SERVER("--url", metavar="URL", help="Use this running server, and start none."),
        ] = None,
        model: Annotated[
            str | None,
            _SERVER(
                "--model",
                metavar="MODEL",
                help="The model to start. With --url, the model to request in place of each "
                "line's own.",
            ),
        ] = None,
        api_key: Annotated[
            str | None,
            _SERVER(metavar="KEY", help="The bearer token for --url.", envvar="API_KEY"),
        ] = None,
        concurrency: Annotated[
            int | None,
            _SERVER(
                metavar="N",
                min=1,
                max=16_384,
                help="The most requests to send at once. Default: from the server's /info.",
            ),
        ] = None,
        retry_timeout: Annotated[
            float,
            _SERVER(
                metavar="SECONDS",
                min=0,
                help="Stop once the server has been unavailable or overloaded for this long.",
            ),
        ] = DEFAULT_RETRY_TIMEOUT,
        max_tokens: Annotated[
            int | None, _REQUESTS(metavar="N", min=1, help="The most tokens in an output.")
        ] = None,
        temperature: Annotated[
            float | None,
            _REQUESTS(metavar="NUMBER", min=0, help="The sampling temperature. 0 is greedy."),
        ] = None,
        top_p: Annotated[
            float | None, _REQUESTS(metavar="FRACTION", min=0, max=1, help="Nucleus sampling.")
        ] = None,
        seed: Annotated[
            int | None, _REQUESTS(metavar="N", min=0, max=2**63 - 1, help="The sampling seed.")
        ] = None,
        system: Annotated[
            str | None, _REQUESTS(metavar="PROMPT", help="The system prompt of a conversation.")
        ] = None,
        raw: Annotated[
            bool,
            _REQUESTS(
                "--raw",
                help="Have the model continue each plain prompt, without the chat template. "
                "Needs --max-tokens.",
            ),
        ] = False,
        extra_body: Annotated[
            str | None,
            _REQUESTS(metavar="JSON", help='Any other request fields, as in {"stop": ["."]}.'),
        ] = None,
        priority: Annotated[
            int | None,
            _REQUESTS(
                metavar="N",
                min=0,
                max=2**31 - 1,
                help="Lower goes first. Default: 100 for a Plimsoll server at --url, so that other "
                "callers go first.",
            ),
        ] = None,
    ) -> None:
        """Run a file of prompts. After an interruption, the same command resumes.

        Each line of INPUT is a prompt, a conversation or a request in OpenAI's batch format.
        OUTPUT gets a line for each, in OpenAI's batch format.

        Without --url it starts a private server. Any arguments of `plimsoll serve` may follow
        INPUT and OUTPUT, such as --model-id and --num-shard.

        The exit status is 0 if every line succeeded, 1 if some got an error, 2 if the command was
        refused, and 3 if the server or the disk failed before the end.
        """
        # Imported here, because `plimsoll serve` imports this module too.
        from plimsoll_launcher.batch import BatchError
        from plimsoll_launcher.batch.command import run_batch
        from plimsoll_launcher.batch.options import Options
        from plimsoll_launcher.batch.private_server import private_settings, without_network
        from plimsoll_launcher.batch.run import Job
        from plimsoll_launcher.bench.target import Target

        for path in input_path, output_path:
            if str(path).startswith("-"):
                raise BatchError(
                    f"Expected a file, not {path}. Give INPUT and OUTPUT first, then the flags."
                )
        options = Options.of(max_tokens, temperature, top_p, seed, system, raw, extra_body)
        job = Job(input_path, output_path, options, model, priority, concurrency, retry_timeout)
        if url is None:
            arguments = [*context.args, *(["--model", model] if model else [])]
            settings, warnings = private_settings(parse_serve(arguments, without_network()))
            raise typer.Exit(run_batch(job, settings, warnings))
        if context.args:
            # A value, or a stray word, may be a secret.
            flag = context.args[0].partition("=")[0]
            name = flag if flag.startswith("-") else "The argument after the two files"
            raise BatchError(
                f"{name} is not a flag of `plimsoll batch`. With --url no server is "
                "started, so those of `plimsoll serve` do not apply."
            )
        raise typer.Exit(run_batch(job, Target.parse(url, api_key and api_key.strip()), []))

    return batch
