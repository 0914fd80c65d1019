"""The object by which a store knows its bucket, and which copy of its database is the original.

It lies in the bucket, the one thing that all copies share, so that they never have two originals.
"""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

from ebbstore.domain.errors import StorageError
from ebbstore.infrastructure.blobs.bucket.interface import Bucket
from ebbstore.infrastructure.database import settings as settings_table
from ebbstore.infrastructure.database.interface import Database

NOT_ORIGINAL = (
    "This database may be a copy, since it was moved, restored or migrated from format 1. So it "
    "deletes nothing from the bucket. If it is the original, run `ebbstore adopt`."
)
NOWHERE = "unknown"  # the original's place, until one is adopted
_LENGTH = 64
# Several of each kind, since a restored database knows of objects that have gone.
_KNOWN = (
    "SELECT id FROM blobs WHERE bucket = 1 AND state = ? AND stored > 0 ORDER BY id DESC LIMIT 8"
)


class Marker:
    def __init__(self, bucket: Bucket, database: Database, key_of: Callable[[str], str]) -> None:
        """`key_of` gives the key of a blob's first object."""
        self._bucket = bucket
        self._database = database
        self._key_of = key_of
        self._established = False

    @property
    def folder(self) -> str:
        """Lets stores share a prefix."""
        return self._database.settings["id"]

    @property
    def key(self) -> str:
        return f"{self.folder}/marker"

    def record_place(self) -> None:
        """Done on opening, so that a copy cannot become the original by using the bucket first."""
        if "place" not in self._database.settings:
            with suppress(StorageError):  # a full disk must not keep the store from opening
                self._record("place", self._here())

    def is_expected(self) -> bool:
        """Whether the store has ever reached its bucket."""
        return _has_reached(self._settings())

    def require(self) -> None:
        """Raises BucketDown unless this is the store's bucket. So does every call below."""
        self._original()

    def is_original(self) -> bool:
        return self._original() == self._here()

    def establish(self) -> None:
        """Write the marker if the store has none yet. A client cannot change its endpoint."""
        if self._established:
            return
        settings = self._prepare()
        if not self._read():
            self._bucket.put(self.key, self._original().encode())
        if "has_marker" not in settings:
            self._record("has_marker", "yes")
        self._established = True

    def name_original(self) -> None:
        self._bucket.put(self.key, self._here().encode())

    def adopt(self) -> None:
        settings, here = self._prepare(), self._here()
        if self._read() is None:
            self._require_known_object(settings)
        self._bucket.put(self.key, here.encode())
        self._record("place", here)
        self._record("has_marker", "yes")

    def _original(self) -> str:
        """The original's place. Until the marker names one, it is the one that was recorded."""
        if found := self._read():
            return found
        settings = self._settings()
        if found is None:
            if "has_marker" in settings:
                raise self._foreign()
            self._require_known_object(settings)
        return settings.get("place") or self._here()

    def _require_known_object(self, settings: dict[str, str]) -> None:
        if "has_shed" not in settings:
            return
        known = self._database.read(
            lambda sql: sql.all(_KNOWN, ("uploaded",)) + sql.all(_KNOWN, ("garbage",))
        )
        if known and all(self._bucket.get(self._key_of(blob), 0, 1) is None for (blob,) in known):
            raise self._foreign()

    def _foreign(self) -> StorageError:
        return self._bucket.outage(
            f"it lacks this store's marker, {self.key}. Check AWS_ENDPOINT, or what is mounted. "
            "If this is the right bucket, put an empty object under that key."
        )

    def _prepare(self) -> dict[str, str]:
        if not _has_reached(settings := self._settings()):
            self._bucket.prepare(self.folder)
        return settings

    def _read(self) -> str | None:
        found = self._bucket.get(self.key, 0, _LENGTH)
        # A power cut may leave a file with its length and zeros for its bytes.
        return None if found is None else found.decode("latin-1").strip().strip("\0")

    def _here(self) -> str:
        return sha256(self._database.place().encode()).hexdigest()

    def _settings(self) -> dict[str, str]:
        return self._database.read(settings_table.read)

    def _record(self, name: str, value: str) -> None:
        self._database.write(lambda sql: settings_table.put(sql, **{name: value}))


def _has_reached(settings: dict[str, str]) -> bool:
    return "has_marker" in settings or "has_shed" in settings
