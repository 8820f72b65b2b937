"""Finds costly requests that a server accepts, by growing fields until it refuses them.

A schema does not say which fields go together, and states few limits. So the search tries bodies
against the server.
"""

import random
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from plimsoll_launcher.bench.recipes import Growth, Path, Recipe, growths
from plimsoll_launcher.bench.routes import Route

_COUNT_LIMIT = re.compile(r"max_(?!.*bytes).*")
_OPTIONS_TRIED = 5
# The part of the payload limit that a field may take. The arrays around it then take the rest.
_SHARES = 1, 1, 1 / 2, 1 / 16, 1 / 256


@dataclass(frozen=True)
class Search:
    info: dict[str, Any]  # the server's /info
    vocab_size: int
    is_accepted: Callable[[Recipe], Awaitable[bool]]
    seed: int = 0
    # The search is for cost in the front end, so prompts are truncated and outputs are short.
    prompt_tokens: int = 2
    output_tokens: int = 2

    async def recipes(self, route: Route, count: int) -> AsyncIterator[Recipe]:
        """At most `count`. Each is built around another field, or another filler for it."""
        if route.schema is None:
            return
        pick = random.Random(f"{self.seed} {route}")
        candidates = list(growths(route.schema, self.vocab_size))
        smallest = Recipe(route, self.prompt_tokens, self.output_tokens)
        # Fields take turns, so one that has many fillers is no likelier than the others.
        fields: dict[Path, list[Growth]] = {}
        for growth in pick.sample(candidates, len(candidates)):
            if not growth.is_option:
                fields.setdefault(growth.path, []).append(growth)
        turns = deque(pick.sample(list(fields.values()), len(fields)))
        while turns and count:
            growth = turns[0].pop()
            if await self.is_accepted(smallest.with_size(growth, 1)):
                yield await self._build_around(growth, smallest, candidates, pick)
                count -= 1
                turns.rotate(-1)
            turns = deque(filter(None, turns))

    async def _build_around(
        self, main: Growth, recipe: Recipe, candidates: list[Growth], pick: random.Random
    ) -> Recipe:
        def some(count: int, population: list[Growth]) -> list[Growth]:
            return pick.sample(population, min(count, len(population)))

        options = [g for g in candidates if g.is_option and g.can_join(main)]
        others = [g for g in candidates if not g.is_option and g.can_join(main)]
        nearest = [option for option in options if option.is_beside(main)]
        recipe = recipe.with_size(main, 1)
        # Options come first, while the body is small and each try is quick.
        for option in *some(2, nearest), *some(_OPTIONS_TRIED, options):
            if all(map(option.can_join, recipe.sizes)):
                recipe = await self._grow(recipe, option)
        recipe = await self._grow(recipe, main, pick.choice(_SHARES))
        # Whichever grows first uses up the payload limit: the number of items, or each item's size.
        groups = [main.enclosing_arrays, some(pick.choice([0, 1, 2]), others)]
        for growth in chain(*pick.sample(groups, 2)):
            if growth in main.enclosing_arrays:
                recipe = await self._grow(recipe, growth)
            elif all(map(growth.can_join, recipe.sizes)):
                recipe = await self._grow(recipe, growth, pick.choice(_SHARES))
        return recipe

    async def _grow(self, recipe: Recipe, growth: Growth, share: float = 1) -> Recipe:
        """Grow to the largest size that the server accepts. If there is none, change nothing."""
        sizes = self._sizes(recipe, growth, share)
        # Try the extremes first: most fields refuse the filler outright, or have no limit.
        ends = [len(sizes) - 1] if growth in recipe.sizes else [0, len(sizes) - 1]
        low, high = 0, len(sizes) - 1
        while low <= high:
            index = ends.pop(0) if ends else (low + high) // 2
            grown = recipe.with_size(growth, sizes[index])
            if len(grown.body()) <= self.info["payload_limit"] and await self.is_accepted(grown):
                recipe, low = grown, index + 1
            else:
                high = index - 1
        return recipe

    def _sizes(self, recipe: Recipe, growth: Growth, share: float) -> list[int]:
        """Sizes to try: the published limits, powers of 2, and the largest that fits in a body."""
        published = {n for key, n in self.info.items() if _COUNT_LIMIT.fullmatch(key) and n}
        base = recipe.with_size(growth, 1).body()
        if growth.is_option:
            is_flag = base == recipe.with_size(growth, 2).body()
            return [1] if is_flag else sorted({1, *published})
        room = min(self.info["payload_limit"] * share, self.info["payload_limit"] - len(base))
        # A filler's items get longer as their numbers do, so the estimate is refined.
        most = 2
        for _ in range(4):
            added = len(recipe.with_size(growth, most).body()) - len(base)
            most = max(1, int(0.97 * room * (most - 1) / added)) if added > 0 else 8 * most
            # A filler may stop growing, as keys do once they have used the whole vocabulary.
            most = min(most, self.info["payload_limit"])
        return sorted(n for n in {most, *published, *(2**k for k in range(31))} if n <= most)
