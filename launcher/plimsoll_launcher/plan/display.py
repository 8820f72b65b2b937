"""A plan as a chart and a few sentences."""

from itertools import cycle

from rich.console import Console
from rich.table import Table
from rich.text import Text

from plimsoll_launcher.plan.command import Plan
from plimsoll_proto.sizes import format_size

_BAR_WIDTH = 40
_COLOURS = ("blue", "magenta", "yellow", "cyan", "red", "green")


def show_plan(plan: Plan, console: Console) -> None:
    needed = sum(plan.memory.values())
    shards = f"{plan.num_shard} shard{'s' * (plan.num_shard > 1)}"
    scope = "on each GPU" if plan.device == "cuda" else "on the CPU, for all processes"
    console.print(Text(f"{plan.model_id}, {plan.dtype}, {shards}", "bold"))
    console.print(f"{format_size(plan.memory_limit)} {scope} ({plan.memory_limit_source})\n")

    table = Table.grid("term", "size", "bar", padding=(0, 2))
    table.columns[1].justify = "right"
    scale, start = _BAR_WIDTH / max(needed, plan.memory_limit), 0
    terms = [(name, size) for name, size in plan.memory.items() if size]
    for (name, size), colour in zip(terms, cycle(_COLOURS)):
        left = min(round(start * scale), _BAR_WIDTH - 1)
        start += size
        bar = "█" * (round(start * scale) - left) or "▏"
        table.add_row(name, format_size(size), Text(" " * left + bar, colour))
    table.add_row("limit", format_size(plan.memory_limit), "─" * round(plan.memory_limit * scale))
    console.print(table)

    if plan.fits:
        console.print(
            f"\n[bold green]It fits.[/] The pool holds {plan.max_batch_total_tokens:,} tokens."
        )
        console.print(
            f"Longest context: {plan.max_total_tokens:,} of the model's {plan.model_max_tokens:,}."
        )
        console.print(_conversations(plan))
        if plan.state_tokens:
            console.print(
                f"Each sequence's recurrent state takes the room of {plan.state_tokens:,} tokens."
            )
    else:
        console.print(f"\n[bold red]It does not fit.[/] It needs {format_size(needed)}.")
    console.print(f"Fewest shards that fit: {plan.fewest_shards or 'none'}.")
    for_full_context = plan.fewest_shards_for_full_context or "none"
    console.print(f"Fewest shards for the model's full context: {for_full_context}.")
    if plan.fallback:
        console.print(
            "This model takes the fallback: transformers runs its layers, which is slower than "
            f"a family. Every shard holds {format_size(plan.replicated_bytes)} of its weights "
            "whole and unquantized."
        )
    if plan.note:
        console.print(plan.note)


def _conversations(plan: Plan) -> str:
    text = f"Conversations of {plan.conversation_tokens:,} tokens that fit at once: "
    if not plan.conversations:
        return f"{text}none, since that is more than the longest context."
    text += f"{plan.conversations:,}"
    if plan.has_windows:
        text += ", since sliding windows free their old blocks"
    if plan.conversations > plan.max_batch_size:
        text += f". Of those, {plan.max_batch_size:,} run at a time (--max-batch-size)"
    return f"{text}."
