"""Which entries of a timeline a turn wrote."""

from collections.abc import Iterable

from ebbstore.domain.records import Entry


class TurnEntries:
    """Collects them from the pages that follow its submission."""

    def __init__(self, submission: str) -> None:
        self._submission = submission
        self._later: set[str | None] = set()
        self.found: list[Entry] = []

    def add(self, page: Iterable[Entry]) -> bool:
        """Whether there can be more.

        Turns run one at a time, so it has ended where a later one writes. A delayed turn begins
        only after some later ones, which is why those do not count before its first entry.
        """
        for entry in page:
            if entry.submission == self._submission:
                self.found.append(entry)
            elif entry.kind == "submission":
                self._later.add(entry.id)
            elif self.found and entry.submission in self._later:
                return False
        return True
