"""After a change of the host's key, rotates each conversation's. Whoever comes to it goes on."""

from ebbstore.application.progress import Progress
from ebbstore.domain.errors import StoreCorrupt
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.commit import rotation
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.commit.transactions import Transactions
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import conversation_pages

_EVENTS = 256  # small conversations share a commit, up to about this many


def finish(transactions: Transactions, progress: Progress) -> list[int]:
    """Returns the tokens of those that are damaged, and so keep their keys."""
    damaged: list[int] = []
    while tokens := transactions.read(rotation.left):
        progress("conversations", *tokens)
        rotating: list[int] = []
        try:
            transactions.write(lambda tx: _some(tx, damaged, rotating))  # noqa: B023
        except StoreCorrupt:
            if not rotating or rotating[-1] in damaged:
                raise
            logger.exception("The conversation with token %d keeps its key", rotating[-1])
            damaged.append(rotating[-1])
    return damaged


def _some(tx: Transaction, damaged: list[int], rotating: list[int]) -> None:
    if not (left := rotation.left(tx.sql)):
        return
    (first, last), room = left, _EVENTS
    for token in conversation_pages.tokens(tx.sql, None, None, first - 1, _EVENTS):
        if token > last:
            break
        if room <= 0:
            rotation.leave(tx.sql, (token, last))
            return
        room -= max(log.count(tx.sql, token), 2)
        if token not in damaged:
            rotating.append(token)
            tx.rotate(token, {})
    rotation.leave(tx.sql, None)
