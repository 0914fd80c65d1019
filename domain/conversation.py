"""What happens to a conversation as a whole. Each of these events stands alone."""

from dataclasses import dataclass
from typing import ClassVar

from ebbstore.domain.event import Event


@dataclass(frozen=True, kw_only=True)
class VisibilityChanged(Event):
    HIDES: ClassVar[bool]

    ids: tuple[str, ...]
    entries: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class EntriesRetracted(VisibilityChanged):
    TOPIC = "ebb.conversation.retracted"
    HIDES = True


@dataclass(frozen=True, kw_only=True)
class EntriesRestored(VisibilityChanged):
    TOPIC = "ebb.conversation.restored"
    HIDES = False


@dataclass(frozen=True, kw_only=True)
class ConversationPinned(Event):
    TOPIC = "ebb.conversation.pinned"


@dataclass(frozen=True, kw_only=True)
class ConversationUnpinned(Event):
    TOPIC = "ebb.conversation.unpinned"


@dataclass(frozen=True, kw_only=True)
class ConversationForked(Event):
    """Opens a fork. It does not name the source, which may be erased later."""

    TOPIC = "ebb.conversation.forked"


@dataclass(frozen=True, kw_only=True)
class ConversationErased(Event):
    """Every earlier event with this `token` is now blank. `conversation` is empty."""

    TOPIC = "ebb.conversation.erased"

    name_hash: str
