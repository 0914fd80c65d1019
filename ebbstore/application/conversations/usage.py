"""Counting the calls of models, summing them, and keeping an erased conversation's."""

from datetime import datetime
from itertools import groupby
from operator import itemgetter

from ebbstore.domain.conversation import Conversation
from ebbstore.domain.submission import Fence
from ebbstore.domain.usage import Call, LedgerOpened, ModelCalled, Usage, UsageKept
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit import described
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.database.interface import Connection, damaged_view
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import calls
from ebbstore.projections.view import slices


class Calls:
    """An attempt's calls. Each waits until a commit has recorded it, whichever that is."""

    def __init__(self, fence: Fence) -> None:
        self._admitted = fence.admitted
        self.waiting: list[Call] = []
        self._taken: tuple[Transaction | None, int] = None, 0  # by the open transaction

    def record(self, tx: Transaction) -> None:
        """Also once the attempt has lost its submission, since they were made all the same."""
        taken = self._taken[1] if self._taken[0] is tx else 0
        if calls := self.waiting[taken:]:
            conversation = tx.conversation(self._admitted.conversation)
            for call in calls:
                about = {"submission": self._admitted.originator_id, **call._asdict()}
                conversation.note(ModelCalled, tx.now, new_id(), **about)
            tx.save(conversation)
            self._taken = tx, taken + len(calls)
            tx.after.append(self.forget_taken)

    def forget_taken(self) -> None:
        """The commit that took them has gone through."""
        del self.waiting[: self._taken[1]]
        self._taken = None, 0


def sums(
    sql: Connection,
    owner: str | None,
    name: str | None,
    since: datetime | None,
    until: datetime | None,
) -> list[Usage]:
    token = None if name is None else Repository(sql).conversation(name).token
    rows = calls.sums(sql, owner, token, since, until)
    return sorted([Usage(_model(sql, at), *rest) for at, *rest in rows], key=lambda it: it.model)


def _model(sql: Connection, position: int) -> str:
    for row in log.page(sql, position - 1, position):
        if isinstance(event := row.decode(), ModelCalled | UsageKept):
            return event.model
    raise damaged_view("usage")


def keep(tx: Transaction, erased: Conversation) -> int:
    """Move its calls to its owner's ledger, unless the owner goes too. Returns how many."""
    if erased.condemned or not (rows := calls.of(tx.sql, erased.token)):
        return 0
    if not (owner := described.at(tx.sql, [erased.token])[0].owner):
        return 0
    open_ones = [
        it for it in described.at(tx.sql, calls.ledgers_of(tx.sql, owner)) if not it.condemned
    ]
    ledger = tx.conversation(open_ones[0].id if open_ones else f"usage {new_id()}", details=True)
    if not open_ones:
        ledger.update(tx.now, new_id(), {"owner": owner})
        ledger.note(LedgerOpened, tx.now, new_id())
    for _, group in groupby(rows, itemgetter(0)):
        for some in slices(list(group)):
            kept = {"model": _model(tx.sql, some[0][1]), "calls": tuple([*r[2:]] for r in some)}
            ledger.note(UsageKept, tx.now, new_id(), **kept)
    tx.save(ledger)
    return len(rows)
