"""The order of claims: by priority, then the owner who has gone longest without, then by age.

A ticket is a runnable submission's position, less its priority in the bits above that. So an
owner's lowest ticket is its next.
"""

from bisect import insort
from collections.abc import Callable
from typing import NamedTuple

from ebbstore.domain.checks import LARGEST

POSITION_BITS = 48
POSITION = (1 << POSITION_BITS) - 1


class Share(NamedTuple):
    """One owner's part of one queue."""

    queue: str
    owner: int


class Rota:
    """The first tickets of the first shares, which is enough to tell the next `size` claims."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._tickets: dict[Share, list[int]] = {}
        self._edges: dict[Share, int] = {}  # the first ticket that it does not have
        self._served: dict[Share, int] = {}  # the position of its last turn
        self._picked: dict[int, int] = {}  # by owner, a later one that this rota gave
        self._is_cut, self._picks = False, 0

    def include(self, share: Share, served: int, tickets: list[int], edge: int) -> None:
        self._tickets[share], self._edges[share] = sorted([*tickets, edge]), edge
        self._served[share] = served

    def cut(self) -> None:
        """There are more shares than it has."""
        self._is_cut = True

    def add(self, share: Share, ticket: int) -> None:
        """What has become runnable since. Its owner has just been served."""
        if share not in self._tickets:
            self.include(share, LARGEST // 2, [], LARGEST)
        if ticket not in self._tickets[share]:
            insort(self._tickets[share], ticket)

    def upcoming(self) -> list[int]:
        """The positions that the next claims are likely to take."""
        rounds = [
            (ticket >> POSITION_BITS, number, ticket)
            for share, tickets in self._tickets.items()
            for number, ticket in enumerate(tickets)
            if ticket < self._edges[share]
        ]
        return [ticket & POSITION for *_, ticket in sorted(rounds)[: self.size]]

    def pick(self, is_open: Callable[[Share], bool]) -> int | bool:
        """The next position, or else whether a newer rota might have one."""
        served, picked = self._served, self._picked
        fronts = [
            (tickets[0] >> POSITION_BITS, picked.get(share.owner, served[share]), tickets[0], share)
            for share, tickets in self._tickets.items()
            if tickets[0] != LARGEST and is_open(share)
        ]
        if self._is_cut and self._picks >= self.size:
            return True
        if not fronts:
            return False
        owner = min(fronts)[-1].owner
        ticket, share = min([front[2:] for front in fronts if front[-1].owner == owner])
        if ticket >= self._edges[share]:
            return True
        self._picks += 1
        picked[owner] = LARGEST // 2 + self._picks
        return self._tickets[share].pop(0) & POSITION
