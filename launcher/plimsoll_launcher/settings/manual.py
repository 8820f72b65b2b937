"""Prints docs/configuration.md, so that it cannot drift from the settings."""

from plimsoll_launcher.settings.schema import Settings, Topic, describe, flag, spelling, variables

_INTRODUCTION = """# Configuration

<!-- Generated from the settings by `make docs`. -->

These are the settings of `plimsoll serve`, whose second name is `text-generation-launcher`.

- A flag wins over its variables, and a variable over those listed after it. The later ones include
  SageMaker's and TGIS's names. Those marked † are read only where TGIS's `MODEL_NAME` is set.
- An empty value counts as unset.
- API keys are the exception to both: every one given is valid, and an empty one stops the start.
- Of a repeated flag the last value counts, unless its description says to repeat it.
- In a variable, a switch takes `true`, `false`, `1` or `0`, in any case.
- Sizes are `24GiB` or `24Gi` (powers of 1,024), `24GB` or `24G` (powers of 1,000), or bytes.
- The `tcp://...` that Kubernetes puts in a `*_PORT` variable is ignored.
- `HF_HOME` and `HF_HUB_OFFLINE` work as they do in `huggingface_hub`.
"""


def _row(name: str) -> str:
    how, field = spelling(name), Settings.model_fields[name]
    flags = [flag(name), how.short_flag, field.default is True and f"--no-{flag(name)[2:]}"]
    names = [f"`{each}`" for each in variables(name)]
    names += [f"`{each}`†" for each in how.with_model_name]
    cells = [
        ", ".join(f"`{each}`" for each in flags if each and how.has_flag),
        ", ".join(names),
        describe(name, quote="`"),
    ]
    return f"| {' | '.join(cells)} |"


def manual() -> str:
    lines = [_INTRODUCTION]
    for topic in Topic:
        lines += [f"## {topic.value}", "", "| Flag | Variable | Meaning |", "|---|---|---|"]
        lines += [_row(name) for name in Settings.model_fields if spelling(name).topic is topic]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(manual(), end="")
