"""The layout of `--help`: plain text, with a section for each topic.

Typer's own panels print each option's Python type, and cut long flags short at 80 columns.
"""

import textwrap
from typing import Any

from typer.core import TyperCommand

_UNGROUPED = "Other options"
_INDENT = " " * 6


class GroupedCommand(TyperCommand):
    """An option's section is its `rich_help_panel`. Needs `rich_markup_mode=None` on the app."""

    # Typer has no public names for the types of the context and the formatter.
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            # Arguments are described in the command's own text.
            if parameter.param_type_name == "option" and (entry := parameter.get_help_record(ctx)):
                title = getattr(parameter, "rich_help_panel", None) or _UNGROUPED
                sections.setdefault(title, []).append(entry)
        for title in sorted(sections, key=lambda title: title == _UNGROUPED):
            formatter.write(f"\n{title}:\n")
            for flags, meaning in sections[title]:
                formatter.write(f"  {flags}\n{_wrap(meaning, formatter.width)}\n")


def _wrap(text: str, width: int) -> str:
    """Never split a flag or model id across lines, so that it can be copied and searched for."""
    return textwrap.fill(
        " ".join(text.split()),
        width,
        initial_indent=_INDENT,
        subsequent_indent=_INDENT,
        break_on_hyphens=False,
    )
