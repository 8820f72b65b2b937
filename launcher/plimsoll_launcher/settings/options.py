"""Turns settings into the command-line options of a Typer command."""

from collections.abc import Callable, Iterable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer

from plimsoll_launcher.settings.fields import Topic, flag
from plimsoll_launcher.settings.schema import Settings, declaration, describe, variables

F = TypeVar("F", bound=Callable[..., None])


def takes_settings(names: Iterable[str], hidden: Iterable[str] = ()) -> Callable[[F], F]:
    """Give a command a flag for each of these settings, in place of its `**flags`.

    It takes those of `hidden` too, but `--help` leaves them out.
    """
    options = [*map(_option, names), *(_option(name, is_hidden=True) for name in hidden)]

    def decorate(command: F) -> F:
        own = signature(command)
        parameters = [*list(own.parameters.values())[:-1], *options]
        command.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _option(name: str, is_hidden: bool = False) -> Parameter:
    """Typer leaves each value as text, so that flags and variables go through the same parser."""
    field, declared = Settings.model_fields[name], declaration(name)
    is_switch = field.annotation in (bool, bool | None) and not declared.takes_value
    kind: Any = bool if is_switch else list[str]
    option = typer.Option(
        f"{flag(name)}/--no-{flag(name)[2:]}" if field.default is True else flag(name),
        *filter(None, [declared.short_flag]),
        help=" ".join([describe(name), *(f"(${v})" for v in variables(name)[:1])]),
        metavar=None if is_switch else declared.metavar or _metavar(field.annotation),
        show_default=False,
        hidden=is_hidden or declared.topic in (Topic.IGNORED, Topic.REFUSED),
        rich_help_panel=declared.topic.value,
    )
    annotation = Annotated[kind | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _metavar(kind: Any) -> str | None:
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_args(kind):  # Annotated[X, ...] or X | None
        return _metavar(get_args(kind)[0])
    return {int: "N", Path: "PATH", bool: "true|false"}.get(kind)
