"""Prints docs/configuration.md, so that it cannot drift from the settings."""

from plimsoll_launcher.settings.fields import Topic, flag
from plimsoll_launcher.settings.schema import Settings, declaration, describe, variables

_INTRODUCTION = """# Configuration

<!-- Generated from the settings by `make docs`. -->

These are the settings of `plimsoll serve`. `text-generation-launcher` is the same command.

- A flag overrides its variables. Where a setting has several variables, the first one listed wins;
  the later ones include SageMaker's and TGIS's names.
- Variables marked † are read only if TGIS's `MODEL_NAME` is set.
- An empty value counts as unset.
- API keys follow other rules: every key that is given is valid, and an empty key is an error.
- If a flag is repeated, the last value counts, unless its description says to repeat it.
- A boolean variable takes `true`, `false`, `1` or `0`, in upper or lower case.
- Sizes are `24GiB` or `24Gi` (powers of 1,024), `24GB` or `24G` (powers of 1,000), or bytes.
- The `tcp://...` that Kubernetes puts in a `*_PORT` variable is ignored.
- `HF_HOME` and `HF_HUB_OFFLINE` work as they do in `huggingface_hub`.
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


def manual() -> str:
    lines = [_INTRODUCTION]
    for topic in Topic:
        lines += [f"## {topic.value}", "", "| Flag | Variable | Meaning |", "|---|---|---|"]
        lines += [_row(name) for name in Settings.model_fields if declaration(name).topic is topic]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(manual(), end="")
