"""The folder of a store that has yet to appear. Its name is new, so all in it is that store's."""

from ebbstore.domain.errors import StorageError
from ebbstore.infrastructure import logger
from ebbstore.infrastructure.blobs.bucket.objects import Objects
from ebbstore.infrastructure.database import settings
from ebbstore.infrastructure.database.interface import Connection

_NOTE = b"A copy of an ebbstore is being made here. If none is running, delete this folder.\n"


class NewFolder:
    """A kill leaves encrypted objects. Their keys were in the database that did not appear."""

    def __init__(self, objects: Objects) -> None:
        self._bucket, self._marker = objects.bucket, objects.marker
        self._note = f"{objects.marker.folder}/unfinished"

    def begin(self, out: Connection) -> None:
        """An empty marker is valid, and names the first to open the store if nothing else does."""
        self._bucket.prepare(self._marker.folder)
        self._bucket.put(self._note, _NOTE)
        self._bucket.put(self._marker.key, b"")
        settings.put(out, has_marker="yes")

    def finish(self) -> None:
        """Before the store appears, so that the note never lies in a live store's folder."""
        self._bucket.delete([self._note])

    def claim(self) -> None:
        """Once the store has appeared, as a file has no place until then."""
        try:
            self._marker.name_original()
        except StorageError as error:
            logger.warning("The copy will write its marker when it first uploads. %s", error)

    def remove(self) -> None:
        try:
            for page in self._bucket.keys(self._marker.folder):
                if keys := [key for key in page if key != self._note]:
                    self._bucket.delete(keys)
            self.finish()
        except StorageError as error:
            logger.warning("A failed copy may have left the folder of %s. %s", self._note, error)
