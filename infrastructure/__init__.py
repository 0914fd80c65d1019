"""Storage, by what each part stores, and the threads that serve it."""

import logging
import os
import time

logger = logging.getLogger("ebbstore")


def new_id() -> str:
    """An id that cannot be guessed, and that sorts by time so that new ones share index pages."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"
