"""Tells a batch whether its keyed writes are repeats, without a read for each."""

from collections import Counter
from collections.abc import Callable

from ebbstore.application.writing.entries import Draft
from ebbstore.domain.entry import AnyEntry
from ebbstore.infrastructure.commit.repository import Repository
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections import keys

_LEAST_LOOKUPS = 4
_KEYS_PER_LOOKUP = 256  # about as many can be listed for the cost of looking one up
_MOST_KEYS = 2**16


class KeyLookups:
    """Lists a conversation's keys once its lookups have cost as much. The commit checks again."""

    def __init__(self) -> None:
        self._lookups = Counter[str]()
        self._listed: dict[str, Callable[[str], bool] | None] = {}  # None if it has too many

    def is_unused(self, conversation: str, key: str) -> bool:
        is_used = self._listed.get(conversation)
        return is_used is not None and not is_used(key)

    def repeated(self, sql: Connection, draft: Draft) -> AnyEntry | None:
        repository, name = Repository(sql), draft.entry.origin.conversation
        found = repository.repeated(draft.entry)
        self._lookups[name] += 1
        if self._lookups[name] >= _LEAST_LOOKUPS and name not in self._listed:
            conversation = repository.conversation(name)
            worth = min(self._lookups[name] * _KEYS_PER_LOOKUP, _MOST_KEYS)
            if conversation.entries <= worth:  # hidden entries have keys too, hence the margin
                self._listed[name] = keys.all_of(sql, conversation.token, 2 * worth)
        return found
