"""Deletes the versions that a bucket keeps of deleted objects, and remembers those that remain.

Those are `garbage` rows whose `bucket` is 2. Their `id` is `<store id>/<blob id>.`, and their `due`
is the time of the last refusal, or 0. A bucket counts as versioned if the marker, or the newest
object being deleted, has a version. Some servers name none for older objects, which is why `adopt`
writes the marker anew.
"""

from ebbstore.infrastructure import logger
from ebbstore.infrastructure.blobs.bucket.marker import NOT_ORIGINAL
from ebbstore.infrastructure.blobs.bucket.objects import Objects
from ebbstore.infrastructure.database.interface import Connection
from ebbstore.projections.view import micros, scalar

# `bucket` is 2 in these rows, which keeps them out of all other work. `due` is the time of the last
# refusal, or 0, so that new ones go first and one that is locked shields no other.
_INSERT = (
    "INSERT INTO blobs VALUES (?, 'garbage', NULL, 0, 0, 2, 0, NULL, NULL, NULL)"
    " ON CONFLICT (id) DO UPDATE SET due = 0"
)
_NEXT = "SELECT id, due FROM blobs WHERE bucket = 2 AND due IS NOT NULL ORDER BY due LIMIT 512"
_REPEATED_REFUSALS = 8  # in one batch, so that a long backlog does not slow every deletion


def remember(objects: Objects, garbage: list[tuple[str, int]]) -> None:
    """Done first, since a deleted object no longer shows that it has versions."""
    if prefixes := objects.versioned(garbage):
        objects.database.write(lambda sql: sql.many(_INSERT, zip(prefixes)))


def prune(objects: Objects) -> bool:
    """Delete the versions of a batch of blobs. True if another batch is worth trying."""
    batch = objects.database.read(lambda sql: sql.all(_NEXT))
    if not batch or not objects.marker.is_original():
        return False
    gone: list[str] = []
    refused: dict[str, str] = {}
    repeated = 0

    def record(sql: Connection) -> None:
        sql.many("DELETE FROM blobs WHERE id = ?", zip(gone))
        sql.many(
            "UPDATE blobs SET due = ? WHERE id = ?",
            [(micros(objects.database.now()), id) for id in refused],
        )

    for prefix, refused_at in batch:
        if refusal := objects.bucket.delete_versions(prefix):
            refused[prefix] = refusal
            if (repeated := repeated + bool(refused_at)) == _REPEATED_REFUSALS:
                break
        else:
            gone.append(prefix)
    objects.database.write(record)
    if refused:
        logger.warning("Old versions of deleted objects remain. %s", min(refused.values()))
    return bool(gone)


def pending(objects: Objects) -> tuple[str, ...]:
    while prune(objects):
        pass
    if not (prefix := objects.database.read(lambda sql: scalar(sql, _NEXT))):
        return ()
    remedy = (
        "Deleting them takes s3:ListBucketVersions, s3:DeleteObjectVersion and no object lock."
        if objects.marker.is_original()
        else NOT_ORIGINAL
    )
    return (
        f"The bucket {objects.bucket.url} keeps old versions of deleted objects, such as "
        f"{prefix}*. {remedy}",
    )
