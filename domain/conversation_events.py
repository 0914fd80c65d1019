"""What happens to a conversation as a whole. Each of these events stands alone."""

from datetime import datetime, timedelta
from typing import ClassVar

from ebbstore.domain.event import Event
from ebbstore.domain.refs import Meta

DEFAULT_HOLD = "default"


class VisibilityChanged(Event):
    """`submission` is the turn that did it, or whose rewind did. Rewinding that turn undoes it.

    With `at_once`, they were added in the same commit, and never showed. `because` is the
    submission or stream that they repeat, and so follow.
    """

    HIDES: ClassVar[bool]

    ids: tuple[str, ...]
    entries: tuple[int, ...]
    submission: str | None = None
    at_once: bool | None = None
    because: str | None = None


class EntriesRetracted(VisibilityChanged):
    TOPIC = "ebb.conversation.retracted"
    HIDES = True


class EntriesRestored(VisibilityChanged):
    TOPIC = "ebb.conversation.restored"
    HIDES = False


class EntryAnnotated(Event):
    """`meta` is the notes on the entry with this `id`, in place of any earlier ones."""

    TOPIC = "ebb.conversation.annotated"

    id: str
    entry: int
    meta: Meta | None = None


class EntriesRedacted(Event):
    """These entries' content is gone from the earlier events. Delete what you have made of it.

    The `trimmed` streams have lost only parts and errors. `stubs` has, by position, the SHA-256 of
    each event that was rewritten.
    """

    TOPIC = "ebb.conversation.redacted"

    ids: tuple[str, ...]
    entries: tuple[int, ...]
    trimmed: tuple[int, ...] = ()
    stubs: dict[str, str]


class ConversationRewound(Event):
    """The turn `to`, which has this `place` in the line, was hidden with all later ones."""

    TOPIC = "ebb.conversation.rewound"

    to: str
    place: int


class Opening(Event):
    """May be a conversation's first event, as an entry's may."""


class ConversationUpdated(Opening):
    """All three as they now are."""

    TOPIC = "ebb.conversation.updated"

    owner: str | None = None
    title: str | None = None
    meta: Meta | None = None


class ConversationPinned(Opening):
    TOPIC = "ebb.conversation.pinned"

    name: str = DEFAULT_HOLD


class ConversationUnpinned(Event):
    """The conversation stays pinned while any other hold is `remaining`."""

    TOPIC = "ebb.conversation.unpinned"

    name: str = DEFAULT_HOLD
    remaining: int = 0


class ConversationRetained(Opening):
    """It is erased at `due`, which each later entry or outcome moves to `keep` after itself."""

    TOPIC = "ebb.conversation.retained"

    keep: timedelta | None = None
    due: datetime | None = None


class ConversationPaused(Opening):
    """A run outside the store is unfinished, so nothing that it may need expires."""

    TOPIC = "ebb.conversation.paused"

    submission: str | None = None  # the turn that ran it. Rewinding that turn ends the pause


class ConversationResumed(Event):
    """The deadlines of its outputs move by as long as the pause has held them."""

    TOPIC = "ebb.conversation.resumed"


class ConversationReserved(Opening):
    """It holds a deleted thread's owner and retention, and is not listed until it is used."""

    TOPIC = "ebb.conversation.reserved"


class Derived(Opening):
    """`sources` are tokens and not ids, because those conversations may be erased later."""

    sources: tuple[int, ...] = ()


class ConversationForked(Derived):
    """Opens a fork. Its sources are all whose entries it may hold copies of."""

    TOPIC = "ebb.conversation.forked"


class ConversationSpawned(Derived):
    """It is a sub-agent's, whose parent runs in the source."""

    TOPIC = "ebb.conversation.spawned"


class ConversationCondemned(Event):
    """Its owner is being erased. It takes no more entries, and its own erasure follows."""

    TOPIC = "ebb.conversation.condemned"


class ConversationErased(Event):
    """Every earlier event with this `token` is now gone. `conversation` is empty.

    Unless it is `final`, a framework's thread may go on in another conversation.
    """

    TOPIC = "ebb.conversation.erased"

    name_hash: str
    final: bool = False
