"""Keeps one caller from taking all of a limited resource, without keeping it from an idle one."""


class Shares:
    """How much of one resource each caller holds.

    Anyone may use the resource up to its limit. Beyond that there is a reserve, for the callers
    that hold less than an equal share. So the caller that has filled the resource is the one to be
    refused, until its requests have ended and the others have their shares. No request that was
    accepted is ever evicted.
    """

    def __init__(self) -> None:
        self._held: dict[str, int] = {}

    def add(self, caller: str | None, amount: int) -> None:
        """`amount` may be negative. `caller` is None for what belongs to no caller."""
        if caller is None:
            return
        if held := self._held.get(caller, 0) + amount:
            self._held[caller] = held
        else:
            self._held.pop(caller, None)

    def reserve_for(self, caller: str | None, reserve: int) -> float:
        """How far into the reserve this caller may go, now that the resource is full.

        The more it holds, the less far, so that it leaves some for the next caller to come.
        """
        others = sorted(held for name, held in self._held.items() if name != caller)
        if caller is None or not others:
            return 0
        # Its max-min fair share: callers that hold little leave the rest of theirs to the others.
        own = self._held.get(caller, 0)
        left, sharing = own + sum(others), len(others) + 1
        for held in others:
            if held * sharing <= left:
                left, sharing = left - held, sharing - 1
        return reserve * max(0, 1 - own * sharing / left)


class SharedLimit:
    """A limit on how many requests are in progress, which callers share in that way."""

    def __init__(self, limit: int, reserve: int) -> None:
        self.limit, self.reserve = limit, reserve
        self._shares, self._count = Shares(), 0

    def has_room(self, caller: str | None) -> bool:
        beyond = self._count - self.limit
        return beyond < 0 or beyond < self._shares.reserve_for(caller, self.reserve)

    def add(self, caller: str | None) -> None:
        self._count += 1
        self._shares.add(caller, 1)

    def remove(self, caller: str | None) -> None:
        self._count -= 1
        self._shares.add(caller, -1)
