"""What the Containerfile says, for tests that stand in for a builder and a runtime."""

import json
import shlex

from tests.deploy.programs import DEPLOY


def _stages():
    stages, lines = {}, []
    for line in (DEPLOY / "Containerfile").read_text().replace("\\\n", " ").splitlines():
        match line.split():
            case ["FROM", base, "AS", name]:
                lines = stages[name] = list(stages.get(base, []))
            case [instruction, *_] if instruction != "#":
                lines.append((instruction, line.removeprefix(instruction).strip()))
    return stages


def instructions(stage, kind):
    """Their arguments, in this stage and those that it is built from."""
    return [arguments for instruction, arguments in _stages()[stage] if instruction == kind]


def environment(stage):
    pairs = (pair for line in instructions(stage, "ENV") for pair in shlex.split(line))
    return dict(pair.split("=", 1) for pair in pairs)


def entry_point(stage):
    return json.loads(instructions(stage, "ENTRYPOINT")[-1])


def copies(stage):
    """Each as its sources and its destination."""
    return [(words[:-1], words[-1]) for words in map(str.split, instructions(stage, "COPY"))]
