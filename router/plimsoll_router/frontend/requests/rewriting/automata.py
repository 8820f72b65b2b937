"""Builds the smallest deterministic automaton for patterns that may have lookaheads.

A lookahead asks that two things match the rest of the text, or that one does and the other does
not. So what remains to be matched is a Boolean formula over the places in the pattern, and each
such formula is one state.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from plimsoll_router.frontend.requests.rewriting.budget import Budget, RewriteError
from plimsoll_router.frontend.requests.rewriting.characters import (
    CODE_POINTS,
    Ranges,
    merged,
    ranges_of,
)
from plimsoll_router.frontend.requests.rewriting.pattern_syntax import (
    ANY_CHARACTER,
    LOOKAHEADS,
    WORD_BOUNDARIES,
    Branches,
    Item,
)

# Alternatives, each a set of conditions. A condition is a place, or a formula that must not hold.
_Formula = frozenset[frozenset["int | _Formula"]]
_Condition = int | _Formula
_Option = frozenset[_Condition]
_FALSE: _Formula = frozenset()
_TRUE: _Formula = frozenset([frozenset()])
_MATCHED = 0
# In the place of a symbol: the start or the end of the text.
_EDGE = -1
_MAX_LOOKAHEADS_AT_ONE_PLACE = 20
_REPETITIONS = {"": (1, 1), "?": (0, 1), "*": (0, None), "+": (1, None)}
# A node or a state takes a few hundred bytes.
_STEPS_OF_AN_OBJECT = 8


class Automaton(NamedTuple):
    """It starts in state 0. `moves[state][symbol]` is the next state."""

    symbols: list[Ranges]
    moves: list[tuple[int, ...]]
    is_accepting: list[bool]


class _Node(NamedTuple):
    """`kind` is `|`, an assertion, or an atom. A lookahead's first target is what it looks for."""

    kind: str
    targets: list[int]


def automaton(found: Sequence[Branches], absent: Sequence[Branches], budget: Budget) -> Automaton:
    """Accepts a text in which a search finds each of `found` and none of `absent`."""
    graph = _Graph(budget)
    start: set[_Condition] = {graph.add_search(pattern) for pattern in found}
    start.update(_place(graph.add_search(pattern)) for pattern in absent)
    symbols = graph.find_symbols()
    states: list[tuple[_Formula, int]] = [(frozenset([frozenset(start)]), _EDGE)]
    numbers = {states[0]: 0}
    moves, is_accepting = [], []
    for formula, previous in states:
        row = []
        for symbol in range(len(symbols)):
            state = (graph.after(formula, previous, symbol), int(graph.is_word(symbol)))
            if state not in numbers:
                budget.spend(_STEPS_OF_AN_OBJECT)
                numbers[state] = len(states)
                states.append(state)
            row.append(numbers[state])
        moves.append(tuple(row))
        is_accepting.append(graph.after(formula, previous, _EDGE) == _TRUE)
    return _minimal(Automaton(symbols, moves, is_accepting), budget)


class _Graph:
    """The places in the patterns. `previous` is _EDGE, or whether a word's character came last."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._nodes = [_Node("|", [])]
        self._ranges: dict[str, Ranges] = {}
        self._symbols_of: dict[str, set[int]] = {}
        self._has_boundaries = False
        # For a place in a bounded repetition: one place that names it, and how many are left.
        self._counters: dict[_Condition, tuple[_Condition, int]] = {}
        self._steps: dict[tuple[int, int, int], _Formula] = {}

    def add_search(self, pattern: Branches) -> int:
        start = self._add_branches(pattern, _MATCHED)
        if all(branch[:1] == (Item("^"),) for branch in pattern):
            return start
        return self._add_item(Item(ANY_CHARACTER, quantifier="*"), start)

    def find_symbols(self) -> list[Ranges]:
        """Groups the characters that no atom tells apart."""
        every = (edge for ranges in self._ranges.values() for pair in ranges for edge in pair)
        edges = sorted({0, CODE_POINTS, *every})
        self._budget.spend(len(edges) * len(self._ranges))
        atoms_at: list[list[str]] = [[] for _ in edges[1:]]
        for atom, ranges in self._ranges.items():
            self._symbols_of[atom] = set()
            for start, end in ranges:
                for index in range(bisect_left(edges, start), bisect_left(edges, end)):
                    atoms_at[index].append(atom)
        groups: dict[tuple[str, ...], list[tuple[int, int]]] = {}
        for atoms, pair in zip(atoms_at, pairwise(edges), strict=True):
            groups.setdefault(tuple(atoms), []).append(pair)
        for symbol, group in enumerate(groups):
            for atom in group:
                self._symbols_of[atom].add(symbol)
        return list(map(merged, groups.values()))

    def is_word(self, symbol: int) -> bool:
        return self._has_boundaries and symbol in self._symbols_of[r"\w"]

    def after(self, formula: _Formula, previous: int, symbol: int) -> _Formula:
        """What remains to be matched after the symbol. After the end, that is true or false."""
        options = []
        for conditions in formula:
            option = _TRUE
            for condition in conditions:
                if isinstance(condition, int):
                    key = (condition, previous, symbol)
                    if key not in self._steps:
                        self._steps[key] = self._step(condition, previous, symbol, ())
                    option = self._both(option, self._steps[key])
                else:
                    option = self._both(option, _not(self.after(condition, previous, symbol)))
            options.append(option)
        return self._pruned(_any(options))

    def _pruned(self, formula: _Formula) -> _Formula:
        """Drops an alternative if another is the same but has more repetitions left."""
        if len(formula) < 2 or not self._counters:
            return formula
        best: dict[_Option, _Option] = {}
        kept = []
        for option in formula:
            left = self._left(option)
            other = best.setdefault(frozenset(left), option)
            other_left = self._left(other)
            if len(left) < len(option) or len(other_left) < len(other):
                kept.append(option)  # one of them is at two places in one repetition
            elif all(count >= other_left[key] for key, count in left.items()):
                best[frozenset(left)] = option
            elif any(count > other_left[key] for key, count in left.items()):
                kept.append(option)
        return frozenset([*kept, *best.values()])

    def _left(self, option: _Option) -> dict[_Condition, int]:
        return dict(self._counters.get(condition, (condition, 0)) for condition in option)

    def _step(self, place: int, previous: int, symbol: int, passed: tuple[int, ...]) -> _Formula:
        if len(passed) > _MAX_LOOKAHEADS_AT_ONE_PLACE:
            raise RewriteError("it has too many lookaheads")
        options = []
        seen, pending = set(passed), [place]
        while pending:
            self._budget.spend()
            index = pending.pop()
            if index == _MATCHED:
                return _TRUE
            if index in seen:
                continue
            seen.add(index)
            kind, targets = self._nodes[index]
            if kind in LOOKAHEADS:
                ahead, rest = (self._step(t, previous, symbol, (*passed, index)) for t in targets)
                options.append(self._both(ahead if kind == "(?=" else _not(ahead), rest))
            elif kind in self._symbols_of:
                if symbol in self._symbols_of[kind]:
                    options.append(_place(targets[0]))
            elif self._holds(kind, previous, symbol):
                pending += targets
        return _any(options)

    def _holds(self, kind: str, previous: int, symbol: int) -> bool:
        if kind in WORD_BOUNDARIES:
            return ((previous == 1) != self.is_word(symbol)) == (kind == r"\b")
        return kind == "|" or (previous if kind == "^" else symbol) == _EDGE

    def _both(self, first: _Formula, second: _Formula) -> _Formula:
        self._budget.spend(1 + len(first) * sum(map(len, second)))
        if first == _TRUE:
            return second
        self._budget.spend(len(second) * sum(map(len, first)))
        return frozenset(left | right for left in first for right in second)

    def _add(self, kind: str, *targets: int) -> int:
        self._budget.spend(_STEPS_OF_AN_OBJECT)
        self._nodes.append(_Node(kind, list(targets)))
        return len(self._nodes) - 1

    def _add_branches(self, branches: Branches, following: int) -> int:
        starts = []
        for branch in branches:
            self._budget.spend(1 + len(branch))
            start = following
            for item in reversed(branch):
                start = self._add_item(item, start)
            starts.append(start)
        return self._add("|", *starts)

    def _add_item(self, item: Item, following: int) -> int:
        least, most = _repetitions(item.quantifier)
        start = following
        if most is None:
            start = self._add("|", following)
            self._nodes[start].targets.append(self._add_once(item, start))
        else:
            first = None
            for count in range(most - least):
                start = self._add("|", following, self._add_once(item, start))
                first = first or start
                self._counters[start] = (first, count)
        for _ in range(least):
            start = self._add_once(item, start)
        return start

    def _add_once(self, item: Item, following: int) -> int:
        if item.text == "(?:":
            return self._add_branches(item.branches, following)
        if item.text in LOOKAHEADS:
            return self._add(item.text, self._add_branches(item.branches, _MATCHED), following)
        if item.branches or item.is_flags:
            raise RewriteError(f"it has `{item.text}`")
        self._has_boundaries |= item.text in WORD_BOUNDARIES
        atom = r"\w" if item.text in WORD_BOUNDARIES else item.text
        if atom not in ("^", "$") and atom not in self._ranges:
            self._budget.spend(len(atom) * _STEPS_OF_AN_OBJECT)
            self._ranges[atom] = ranges_of(atom)
        return self._add(item.text, following)


def _repetitions(quantifier: str) -> tuple[int, int | None]:
    if quantifier in _REPETITIONS:
        return _REPETITIONS[quantifier]
    bounds = quantifier[1:-1].split(",")
    least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1] else None
    if most is not None and most < least:
        raise RewriteError(f"it has `{quantifier}`")
    return least, most


def _place(index: int) -> _Formula:
    return _TRUE if index == _MATCHED else frozenset([frozenset([index])])


def _not(formula: _Formula) -> _Formula:
    if formula in (_TRUE, _FALSE):
        return _FALSE if formula else _TRUE
    return frozenset([frozenset([formula])])


def _any(options: list[_Formula]) -> _Formula:
    return _TRUE if _TRUE in options else _FALSE.union(*options)


def _minimal(given: Automaton, budget: Budget) -> Automaton:
    """Moore's algorithm: splits groups of states until no symbol tells a group's states apart."""
    groups = list(map(int, given.is_accepting))
    while True:
        budget.spend(len(groups) * (1 + len(given.symbols) // 16))
        numbers: dict[tuple[int, ...], int] = {}
        finer = [
            numbers.setdefault((group, *map(groups.__getitem__, row)), len(numbers))
            for group, row in zip(groups, given.moves, strict=True)
        ]
        if finer == groups:
            is_accepting = dict(zip(groups, given.is_accepting, strict=True))
            return Automaton(given.symbols, [key[1:] for key in numbers], [*is_accepting.values()])
        groups = finer
