"""What one transaction knows of whose turn it is, and of the room that the limits leave."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime

from ebbstore.domain.queues import QueueSet, Room
from ebbstore.domain.rota import POSITION, Rota, Share
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.commit.known import Known
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.eventlog import log, mapper
from ebbstore.projections import limits, shares
from ebbstore.projections.queue import queue_hash
from ebbstore.projections.view import Answer, Row, moment


def queue_set(row: Row) -> QueueSet:
    if not isinstance(event := mapper.decode(*row[-4:]), QueueSet):
        raise damaged_view("the queues")
    return event


class TurnTaking:
    """Each `ask` sends queries. Calling what it returns takes the answers in."""

    def __init__(self, sql: Connection, known: Known, now: Callable[[], datetime]) -> None:
        self._sql, self._known, self._now = sql, known, now
        self.rotas: dict[tuple[str, ...], Rota] = {}
        self.rooms: dict[str, Room | None] = {}  # None for a queue that was never set
        self.skipped: set[object] = set()  # damaged submissions and shares

    def forget(self) -> None:
        self.rotas.clear()
        self.rooms.clear()

    def ask_rota(self, queues: tuple[str, ...], size: int) -> Answer[None]:
        sql, spare = self._sql, len(self.skipped)
        hashes = {name: queue_hash(sql, name) for name in queues}
        asked = {
            name: sql.ask(*shares.fronts(queue, size, spare, [*hashes.values()]))
            for name, queue in hashes.items()
        }

        def take() -> None:
            rota, skipped = Rota(size), len(self.skipped)
            for name, answer in asked.items():
                if self._include(rota, name, answer()) >= size + spare:
                    rota.cut()
            if len(self.skipped) == skipped:
                self.rotas[queues] = rota

        return take

    def _include(self, rota: Rota, queue: str, rows: list[Row]) -> int:
        found = defaultdict[Row, list[int]](list)
        for owner, served, edge, _, ticket in rows:
            found[owner, served, edge] += [ticket] if type(ticket) is int else []
        for (owner, served, edge), tickets in found.items():
            share = Share(queue, owner)
            if tickets and type(served) is type(edge) is int:
                sound = [each for each in tickets if each & POSITION not in self.skipped]
                rota.include(share, served, sound, edge)
            elif share not in self.skipped:
                logger.error("Skipping an owner's turn. %s", damaged_view("the owners' shares"))
                self.skipped.add(share)
        return len(found)

    def ask_rooms(self, queues: tuple[str, ...], *, lazy: bool) -> list[Answer[object]]:
        unknown = [name for name in dict.fromkeys(queues) if name not in self.rooms]
        return [self._ask_room(name, lazy) for name in unknown if name not in self._known.unset]

    def _ask_room(self, name: str, lazy: bool) -> Answer[None]:
        sql, queue = self._sql, queue_hash(self._sql, name)
        settings = log.ask_joined(sql, limits.settings(queue), queue_set, lazy=lazy)
        running, started = (
            limits.ask_running(sql, queue),
            limits.ask_started(sql, queue, self._now()),
        )

        def take() -> None:
            self.rooms[name] = room = next(
                (Room(e.record(), e.timestamp) for e in settings()), None
            )
            if not room:
                self._known.unset.add(name)
                return
            for position, owner in running():
                room.occupy(position, owner)
            for count, until in started():
                room.started, room.frees_at = count, moment(until)

        return take

    def room(self, queue: str) -> Room | None:
        for answer in self.ask_rooms((queue,), lazy=True):
            answer()
        return self.rooms.get(queue)

    def pick(self, queues: tuple[str, ...], load: Callable[[list[int]], None]) -> int | None:
        """The position of the submission whose turn it is. `load` gets those that may follow."""
        rooms = {name: self.room(name) for name in queues}
        if all(room and room.limit() for room in rooms.values()):
            return None

        def is_open(share: Share) -> bool:
            return not ((room := rooms[share.queue]) and room.limit(share.owner))

        while True:
            rota = self.rotas.get(queues)
            if rota and (found := rota.pick(is_open)) is not True:
                return found or None
            self.rotas.pop(queues, None)
            self.ask_rota(queues, rota.size if rota else 1)()
            if rota := self.rotas.get(queues):
                load(rota.upcoming())

    def reopens(self, queues: tuple[str, ...]) -> datetime | None:
        """When the first of them that has used up its rate may start more."""
        rooms = [room for name in queues if (room := self.room(name)) and room.limit() == "rate"]
        return min([room.frees_at for room in rooms if room.frees_at], default=None)
