"""`plimsoll plan`: will it fit, and how many tokens, from `config.json` alone."""

from dataclasses import dataclass
from itertools import cycle

from rich.console import Console
from rich.table import Table
from rich.text import Text

from plimsoll_launcher import sizing
from plimsoll_launcher.cuda_driver import DriverError, visible_gpus, without_bfloat16
from plimsoll_launcher.hub.source import Source
from plimsoll_launcher.settings import Settings
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import Host, MemoryLimit
from plimsoll_proto.sizes import ceil_div, format_size
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.cache import BLOCK_TOKENS
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.workspace import DTYPE_BYTES

_BAR_WIDTH = 40
_COLOURS = ("blue", "magenta", "yellow", "cyan", "red", "green")
_GPU_NOTE = (
    "This is an estimate: the CUDA context, graphs and NCCL are typical figures, "
    "which only warmup on the GPU can measure."
)


@dataclass(frozen=True)
class Plan:
    model_id: str
    device: str
    dtype: str
    num_shard: int
    memory_limit: int
    memory_limit_source: str
    fits: bool
    # Where it does not fit, the pool is the least that would do.
    memory: dict[str, int]
    max_batch_total_tokens: int
    max_total_tokens: int
    model_max_tokens: int
    fewest_shards: int | None
    note: str | None


def make_plan(settings: Settings) -> Plan:
    """With --memory-limit, the plan is for any machine with that much. Without, for this one."""
    on_gpu = settings.device == "cuda"
    if settings.memory_limit is not None:
        limit = MemoryLimit(settings.memory_limit, "--memory-limit")
    elif on_gpu:
        raise StartError("Give each GPU's memory, as in --memory-limit 24GiB.")
    else:
        limit = Host().memory_limit(None, ours=0)
    model = read_spec(Source.of(settings).locate_config(), settings.model_options)
    demand = sizing.resolve_demand(settings, model)
    dtype, note = _plan_dtype(settings, model)
    least_blocks = ceil_div(demand.shortest_context, BLOCK_TOKENS)

    def fits_on(shard_count: int) -> bool:
        budget = sizing.estimate(settings, model, dtype, shard_count, limit, on_gpu)
        return budget.pool_blocks(demand) >= least_blocks

    budget = sizing.estimate(settings, model, dtype, settings.num_shard, limit, on_gpu)
    fits = fits_on(settings.num_shard)
    blocks = budget.pool_blocks(demand) if fits else 0
    return Plan(
        model_id=settings.model_id,
        device="cuda" if on_gpu else "cpu",
        dtype=dtype,
        num_shard=settings.num_shard,
        memory_limit=limit.bytes,
        memory_limit_source=limit.source,
        fits=fits,
        memory=budget.with_pool(max(blocks, least_blocks)),
        max_batch_total_tokens=blocks * BLOCK_TOKENS,
        max_total_tokens=min(demand.longest_context, blocks * BLOCK_TOKENS),
        model_max_tokens=model.max_positions,
        fewest_shards=next(filter(fits_on, range(1, model.max_shards + 1)), None),
        note=note,
    )


def _plan_dtype(settings: Settings, model: ModelSpec) -> tuple[str, str | None]:
    """The type that `serve` would choose on this machine's GPUs, or else on recent ones."""
    if settings.device != "cuda":
        return sizing.resolve_dtype(settings, model), None
    try:
        gpus = visible_gpus()[: settings.num_shard]
    except DriverError:
        gpus = []
    dtype = sizing.resolve_dtype(settings, model, has_bfloat16=not without_bfloat16(gpus))
    on_old_gpus = sizing.resolve_dtype(settings, model, has_bfloat16=False)
    if DTYPE_BYTES[on_old_gpus] == DTYPE_BYTES[dtype]:
        return dtype, _GPU_NOTE
    return dtype, (
        f"{_GPU_NOTE} On a GPU without bfloat16, such as a T4, this model runs in {on_old_gpus}: "
        f"plan for one with --dtype {on_old_gpus}."
    )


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
    else:
        console.print(f"\n[bold red]It does not fit.[/] It needs {format_size(needed)}.")
    console.print(f"Fewest shards that fit: {plan.fewest_shards or 'none'}.")
    if plan.note:
        console.print(plan.note)
