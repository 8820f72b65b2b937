"""Prints docs/configuration.md, so that it cannot drift from the settings."""

from plimsoll_launcher.settings.fields import Topic, flag
from plimsoll_launcher.settings.schema import Settings, declaration, describe, variables
from plimsoll_launcher.settings.vllm.rules import Outcome, Rule, flags_of
from plimsoll_launcher.settings.vllm.table import RULES, SHORT_FLAGS, VERSION

_INTRODUCTION = """# Configuration

<!-- Generated from the settings by `make docs`. -->

These are the settings of `plimsoll serve`. `text-generation-launcher` is the same command.

- A flag overrides its variables. Where a setting has several variables, the first one listed wins;
  the later ones include SageMaker's, Vertex AI's and TGIS's names.
- Variables marked † are read only if TGIS's `MODEL_NAME` is set.
- An empty value counts as unset.
- API keys follow other rules: every key that is given is valid, and an empty key is an error.
- If a flag is repeated, the last value counts, unless its description says to repeat it.
- A boolean variable takes `true`, `false`, `1` or `0`, in upper or lower case.
- Sizes are `24GiB` or `24Gi` (powers of 1,024), `24GB` or `24G` (powers of 1,000), or bytes.
- The `tcp://...` that Kubernetes puts in a `*_PORT` variable is ignored.
- `HF_HOME` and `HF_HUB_OFFLINE` work as they do in `huggingface_hub`.
"""
_VLLM = f"""## vLLM's flags

These are the flags of `vllm serve` {VERSION} that are not listed above under the same name, and
a few of older versions. [Migrating from vLLM](migrating-from-vllm.md) has the spellings and the
defaults.
"""


def _row(name: str) -> str:
    declared, field = declaration(name), Settings.model_fields[name]
    flags = [flag(name), declared.short_flag, field.default is True and f"--no-{flag(name)[2:]}"]
    names = [f"`{each}`" for each in variables(name)]
    names += [f"`{each}`†" for each in declared.with_model_name]
    cells = [
        ", ".join(f"`{each}`" for each in flags if each and declared.has_flag),
        ", ".join(names),
        describe(name, quote="`"),
    ]
    return f"| {' | '.join(cells)} |"


def _vllm_row(rule: Rule) -> str:
    short = {name: f" (`{each}`)" for each, name in SHORT_FLAGS.items()}
    cells = []
    for each in flags_of(rule):
        values = ", ".join(f"`{value}`" for value in each.accepted)
        limit = "unless it is" if rule.outcome is Outcome.REFUSED else "if it is one of"
        cell = f"`--{each.name}`{short.get(each.name, '')}"
        cells.append(f"{cell} ({limit} {values})" if values else cell)
    return f"| {', '.join(cells)} | {rule.meaning} |"


def manual() -> str:
    lines = [_INTRODUCTION]
    for topic in Topic:
        lines += [f"## {topic.value}", "", "| Flag | Variable | Meaning |", "|---|---|---|"]
        lines += [_row(name) for name in Settings.model_fields if declaration(name).topic is topic]
        lines.append("")
    lines.append(_VLLM)
    for outcome in Outcome:
        lines += [f"### {outcome.value}", "", "| vLLM's flags | In Plimsoll |", "|---|---|"]
        lines += [_vllm_row(rule) for rule in RULES if rule.outcome is outcome]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(manual(), end="")
