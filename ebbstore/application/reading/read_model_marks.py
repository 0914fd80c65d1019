"""Records in a read model's view which history it has read, so that a restore is noticed.

All that every view can keep is a rising 63-bit number under a name. So a mark is a position with
the first bits of the chain's link there. `given` is written before each page of events, and so
covers the view's position after any kill. `done` is the exact place at which a run stopped. A mark
cannot be lowered, so a view that goes on in another history starts a new generation of names.
"""

from contextlib import suppress
from itertools import count

from eventsourcing.persistence import IntegrityError, Tracking, TrackingRecorder

from ebbstore.domain.errors import Conflict, InvalidInput, StoreClosed
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.infrastructure.eventlog import log
from ebbstore.infrastructure.eventlog.chain import Place

_LINK_BITS = 23  # leaves 40 for the position


def _mark(place: Place) -> int:
    return place.position << _LINK_BITS | int.from_bytes(place.link[:4]) >> (32 - _LINK_BITS)


def _holds(sql: Connection, mark: int) -> bool:
    place = log.place_at(sql, mark >> _LINK_BITS)
    return place is not None and _mark(place) == mark


class Marks:
    def __init__(self, transactions: Transactions, view: TrackingRecorder) -> None:
        self._transactions = transactions
        self._view = view
        self._generation = self._given = 0

    def resume(self) -> Place:
        """Where the view stands in this log. Raises Conflict if it has read another."""
        if self._view.max_tracking_id(self._name("unused", 0)):
            raise InvalidInput("A view must keep a position for each application name.")
        position = self._position()  # before the marks, which another run may move meanwhile
        self._generation = next(n for n in count() if not self._read("given", n + 1))
        given, done = (self._read(kind, self._generation) for kind in ("given", "done"))

        def check(sql: Connection) -> tuple[Place, bool]:
            place = log.place_at(sql, position)
            if place is None:
                raise _conflict("is ahead of this store's log")
            same = _holds(sql, given)
            if position and not same and done != _mark(place):
                raise _conflict("was given events that are not in this store's log")
            return place, same

        place, same = self._transactions.read(check)
        if same:
            self._given = given
        else:
            self._generation += 1
        self.giving(place)  # a view may have come this far with no mark
        return place

    def giving(self, place: Place) -> None:
        """Call before the projection gets any of the events up to this place."""
        if (mark := _mark(place)) > self._given:
            self._write("given", mark)
            self._given = mark

    def stopped(self) -> None:
        """A view that stopped short of what it was given may go on after a restore to there."""
        position = self._position()

        def find(sql: Connection) -> Place | None:
            return log.place_at(sql, position) if _holds(sql, self._given) else None

        if 0 < position < self._given >> _LINK_BITS:
            with suppress(StoreClosed):
                if place := self._transactions.read(find):
                    self._write("done", _mark(place))

    def _position(self) -> int:
        return self._view.max_tracking_id(self._transactions.application.name) or 0

    def _name(self, kind: str, generation: int) -> str:
        return f"{self._transactions.application.name}:{kind}:{generation}"

    def _read(self, kind: str, generation: int) -> int:
        return self._view.max_tracking_id(self._name(kind, generation)) or 0

    def _write(self, kind: str, mark: int) -> None:
        with suppress(IntegrityError):  # another run on this view has come as far
            self._view.insert_tracking(Tracking(self._name(kind, self._generation), mark))


def _conflict(fault: str) -> Conflict:
    return Conflict(
        f"The read model {fault}, as after a restore. Delete it, and let it start again."
    )
