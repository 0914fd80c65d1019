"""What a command declares that it will read, so that its group can fetch all of that at once."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ebbstore.domain.entry import Mark
from ebbstore.infrastructure.blobs.table import Prepared
from ebbstore.projections.view import Row


class Line(NamedTuple):
    """The first `length` of a conversation's line."""

    conversation: str
    token: int
    length: int


class Needs(NamedTuple):
    """A command may still read what it did not declare, at the cost of a round trip of its own."""

    conversations: Sequence[str] = ()
    details: Sequence[str] = ()  # conversations, with their owners and holds
    keys: Sequence[tuple[str, str]] = ()  # each after its conversation's name
    shown: Sequence[str] = ()  # the ids of entries to hide or show
    submissions: Sequence[int] = ()  # by position
    statuses: Sequence[int] = ()  # the same, for a look at who owns them
    named: Sequence[str] = ()  # submissions, by id
    waiters: Sequence[int] = ()  # those that wait for these submissions
    lines: Sequence[Line] = ()
    marks: Sequence[tuple[int, Mark]] = ()  # each after its conversation's token
    records: Sequence[tuple[int, Row]] = ()  # a page of a run's marks, by where it begins
    claims: Sequence[tuple[tuple[str, ...], int]] = ()  # from which queues, and how many
    alarm: Sequence[bool] = ()  # whether any delay or wait is over
    streams: Sequence[str] = ()
    progress: Sequence[str] = ()  # those of `streams` whose chunks a read counts or opens
    tails: Sequence[int] = ()  # the streams whose chunks it counts or adds to, by position
    values: Sequence[Prepared] = ()


NOTHING = Needs()


def together(needs: Sequence[Needs]) -> Needs:
    if len(needs) <= 1:
        return needs[0] if needs else NOTHING
    return Needs._make([list(chain.from_iterable(kind)) for kind in zip(*needs, strict=True)])
