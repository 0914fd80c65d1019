"""Files to upload, and a look at what they leave in the sidecar tables."""

import io
import os

from tests.support import raw

PART = 256 * 1024
MIB = 2**20


class Upload(io.BytesIO):
    """Random bytes, which do not compress. Calls `on_read(offset)` before each read."""

    def __init__(self, size, on_read):
        super().__init__(os.urandom(size))
        self._on_read = on_read

    def read(self, size=-1):
        self._on_read(self.tell())
        return super().read(size)


def sidecars(url):
    """How many blobs and parts there are, whether owned or not."""
    with raw(url) as run:
        return tuple(run(f"SELECT count(*) FROM {table}")[0][0] for table in ("blobs", "parts"))
