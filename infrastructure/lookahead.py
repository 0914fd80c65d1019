"""Fetches what a group's commands will read, in one query for each kind and not one for each.

On a server, every read is a round trip made while the log is locked.
"""

from collections import deque
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from ebbstore.domain.event import EntryEvent, Event
from ebbstore.projections import conversations, queue
from ebbstore.projections.view import Sql


class Needs(NamedTuple):
    """Only a hint: what was not fetched ahead, or has changed since, is read when asked for."""

    conversation: str | None = None
    submission: int | None = None
    runnable: bool = False


NOTHING = Needs()


class Lookahead:
    def __init__(self, sql: Sql, now: datetime, needs: Sequence[Needs]) -> None:
        self._sql = sql
        self._changed: set[int] = set()  # tokens
        self._conversations: dict[str, conversations.Found | None] = {}
        self._submissions: dict[int, queue.Snapshot] = {}
        self._runnable: deque[queue.Snapshot] = deque()
        if len(needs) < 2:
            return
        if names := list({need.conversation for need in needs if need.conversation}):
            self._conversations = conversations.find_all(sql, names)
        if entries := [need.submission for need in needs if need.submission]:
            self._submissions = {found.position: found for found in queue.at_all(sql, entries)}
        if claims := sum(need.runnable for need in needs):
            self._runnable.extend(queue.listing(sql, "runnable", now, 0, claims))

    def note(self, event: Event) -> None:
        self._changed.add(event.token)
        if isinstance(event, EntryEvent):
            self._conversations.pop(event.conversation, None)
        else:
            self._conversations.clear()  # an erasure does not name its conversation

    def conversation(self, name: str) -> conversations.Found | None:
        if name in self._conversations:
            return self._conversations[name]
        return conversations.find(self._sql, name)

    def submission(self, entry: int) -> queue.Snapshot | None:
        found = self._submissions.get(entry)
        return found if found and found.token not in self._changed else queue.at(self._sql, entry)

    def next_runnable(self) -> queue.Snapshot | None:
        """The oldest as the group began. Its commands are concurrent, so claims may come first."""
        if self._runnable and self._runnable[0].token not in self._changed:
            return self._runnable.popleft()
        self.forget_runnable()
        return None

    def forget_runnable(self) -> None:
        self._runnable.clear()
