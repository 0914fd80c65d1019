"""Deletes garbage from the database in short steps, and gives its space back."""

import time
from functools import partial
from itertools import count

from ebbstore.application.progress import Progress, silent
from ebbstore.infrastructure.blobs import table as blobs
from ebbstore.infrastructure.commit.transactions import Transactions

_TURN = 0.001  # between steps, so that a waiting writer gets the lock


def sweep(
    transactions: Transactions,
    steps: int | None = None,
    *,
    trim: bool = True,
    progress: Progress = silent,
) -> None:
    for step in count() if steps is None else range(steps):
        if not transactions.reclaim(blobs.sweep, partial(blobs.sweep, room=1)):
            break
        transactions.database.shrink()
        progress("sidecars", step + 1, 0)
        time.sleep(_TURN)
    while transactions.database.shrink():
        time.sleep(_TURN)
    if trim:
        transactions.database.trim()
