"""Writes an automaton as a plain regex, by removing its states one by one."""

from typing import NamedTuple

from plimsoll_router.frontend.requests.rewriting.automata import Automaton
from plimsoll_router.frontend.requests.rewriting.budget import Budget
from plimsoll_router.frontend.requests.rewriting.characters import atom_of, merged

_START, _END = -1, -2
_CHARACTERS_PER_STEP = 8
_QUANTIFIERS = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}


class _Run(NamedTuple):
    """An atom or a group, repeated. Counting keeps a bound on length from nesting deeply."""

    text: str
    least: int = 1
    most: int | None = 1


_Path = tuple[_Run, ...]


def regex_of(automaton: Automaton, budget: Budget) -> str | None:
    """It matches whole texts. None if the automaton accepts nothing."""
    leaving = _edges(automaton)
    entering: dict[int, dict[int, _Path]] = {state: {} for state in (*leaving, _END)}
    for state, paths in leaving.items():
        for target, path in paths.items():
            entering[target][state] = path

    def growth(state: int) -> tuple[int, int]:
        has_loop = state in leaving[state]
        return (len(entering[state]) - has_loop) * (len(leaving[state]) - has_loop), -state

    remaining = set(range(len(automaton.moves)))
    while remaining:
        budget.spend(len(remaining))
        state = min(remaining, key=growth)
        remaining.remove(state)
        sources, targets = entering.pop(state), leaving.pop(state)
        sources.pop(state, None)
        loop = (_Run(_unit(targets.pop(state)), 0, None),) if state in targets else ()
        for target in targets:
            del entering[target][state]
        for source, before in sources.items():
            del leaving[source][state]
            for target, after in targets.items():
                path = _joined(_joined(before, loop), after)
                if target in leaving[source]:
                    path = _either(leaving[source][target], path)
                budget.spend(1 + sum(len(run.text) for run in path) // _CHARACTERS_PER_STEP)
                leaving[source][target] = entering[target][source] = path
    return _written(leaving[_START][_END]) if _END in leaving[_START] else None


def _edges(automaton: Automaton) -> dict[int, dict[int, _Path]]:
    edges: dict[int, dict[int, _Path]] = {_START: {0: ()}}
    for state, row in enumerate(automaton.moves):
        ranges: dict[int, list[tuple[int, int]]] = {}
        for symbol, target in zip(automaton.symbols, row, strict=True):
            ranges.setdefault(target, []).extend(symbol)
        edges[state] = {target: (_Run(atom_of(merged(r))),) for target, r in ranges.items()}
        if automaton.is_accepting[state]:
            edges[state][_END] = ()
    return edges


def _joined(first: _Path, second: _Path) -> _Path:
    if not first or not second or first[-1].text != second[0].text:
        return first + second
    left, right = first[-1], second[0]
    most = None if left.most is None or right.most is None else left.most + right.most
    return (*first[:-1], _Run(left.text, left.least + right.least, most), *second[1:])


def _either(first: _Path, second: _Path) -> _Path:
    start: _Path = ()
    end: _Path = ()
    while first and second and first[-1] == second[-1]:
        end, first, second = (first[-1], *end), first[:-1], second[:-1]
    while first and second and first[0] == second[0]:
        start, first, second = (*start, first[0]), first[1:], second[1:]
    if first and second:
        middle = _Run(f"(?:{_written(first)}|{_written(second)})")
    elif len(only := first or second) == 1 and only[0].least <= 1:
        middle = only[0]._replace(least=0)
    else:
        middle = _Run(_unit(only), 0)
    return _joined(_joined(start, (middle,)), end)


def _unit(path: _Path) -> str:
    is_single = len(path) == 1 and path[0].least == path[0].most == 1
    return path[0].text if is_single else f"(?:{_written(path)})"


def _written(path: _Path) -> str:
    return "".join(
        text + _QUANTIFIERS.get((least, most), f"{{{least},{'' if most is None else most}}}")
        for text, least, most in path
    )
