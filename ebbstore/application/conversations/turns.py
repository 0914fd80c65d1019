"""Cuts a conversation at a turn, which is a submission with all that its attempts wrote."""

from collections.abc import Iterator

from ebbstore.application.conversations import visibility
from ebbstore.application.queue import submissions
from ebbstore.domain.checks import LARGEST
from ebbstore.domain.conversation import Conversation
from ebbstore.domain.conversation_events import (
    ConversationPaused,
    ConversationRewound,
    EntriesRestored,
    VisibilityChanged,
)
from ebbstore.domain.cut import Cut, is_rewound
from ebbstore.domain.errors import NotFound
from ebbstore.domain.event import topics_of
from ebbstore.domain.submission import Submission
from ebbstore.infrastructure import new_id
from ebbstore.infrastructure.commit.repository import Replayed
from ebbstore.infrastructure.commit.transaction import Transaction
from ebbstore.infrastructure.eventlog import log
from ebbstore.projections import queue, timeline

_STEP_BYTES = 2**20  # of events for each few round trips, all of which hold the write lock
_VISIBILITY = sorted(topics_of(VisibilityChanged))
_REWINDING = sorted(topics_of(ConversationRewound, EntriesRestored))


def from_turn(
    tx: Transaction, conversation: Conversation, id: str
) -> tuple[dict[str, int], Submission]:
    """The positions of this turn and the later ones, by id, and this one."""
    first: Submission = tx.repository.entry(id, "submission")
    if first.origin.token != conversation.token:
        raise NotFound(f"Conversation {conversation.id!r} has no submission with the id {id!r}.")
    return queue.turns_from(tx.sql, conversation.token, first.place), first


def cut(tx: Transaction, token: int, turns: dict[str, int], first: Submission | None) -> Cut:
    changes = visibility.events_since(tx, token, min(turns.values()), _VISIBILITY) if turns else ()
    return Cut(turns.keys(), first.origin.entry if first else LARGEST, changes)


def shown(
    tx: Transaction, token: int, cut: Cut, after: int, until: int
) -> Iterator[list[Replayed]]:
    """Pages of the entries that would show, had the turns that are cut hidden or restored none."""
    for low, high in log.spans(tx.sql, token, until, _STEP_BYTES):
        if high > after:
            showing = set(timeline.positions(tx.sql, token, max(low, after), high, LARGEST))
            known = showing | {each for each in cut.undone if max(low, after) < each <= high}
            if page := sorted(each for each in known if cut.shows(each, each in showing)):
                yield tx.repository.replay(page)


def rewind(tx: Transaction, name: str, to: str) -> None:
    conversation = tx.conversation(name)
    conversation.require_writable()
    submissions.release_due(tx, conversation.token)  # or the turns' order would depend on the tick
    turns, first = from_turn(tx, conversation, to)
    place = abs(first.place)
    if is_rewound(to, place, visibility.events_since(tx, conversation.token, place, _REWINDING)):
        return  # a repeated request must not take what has replaced the turn
    rewound = cut(tx, conversation.token, turns, first)
    undone, taken = dict(rewound.undone.values()), list[str]()
    for page in shown(tx, conversation.token, rewound, min(turns.values()) - 1, LARGEST):
        taken += [entry.id for entry, _ in page if rewound.takes(entry)]
    for id in taken:
        undone.pop(id, None)
    conversation.rewind(tx.now, new_id(), to, place)
    if conversation.paused:
        pauses = list(
            visibility.events_since(tx, conversation.token, place, [ConversationPaused.TOPIC])
        )
        if pauses and pauses[-1].submission in turns:
            conversation.resume(tx.now, new_id())
    tx.save(conversation)
    visibility.show_as(tx, name, taken, visible=False)
    for visible in (False, True):
        # In the turn's name, so that rewinding further still undoes what earlier turns did.
        ids = [id for id, wanted in undone.items() if wanted == visible]
        visibility.show_as(tx, name, ids, visible=visible, submission=to)
    for id in queue.unsettled(tx.sql, conversation.token).keys() & turns.keys():
        submissions.cancel(tx, id, turns.keys())
