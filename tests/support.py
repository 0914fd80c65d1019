"""What many tests need: a clock to move, real text, other processes and the raw tables."""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import textwrap
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

from tests.harness.tampering import raw as raw
from tests.harness.tampering import sql as sql
from tests.servers import is_postgres as is_postgres

ROOT = Path(__file__).parent.parent
TRANSCRIPTS = ROOT.parent / "shared" / "transcripts"
START = datetime(2030, 1, 1, tzinfo=UTC)


class Clock:
    def __init__(self, now=START):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, **duration):
        self.now += timedelta(**duration)


def noise(size):
    """Text that is different each time, and compresses only by half."""
    return os.urandom(size // 2 + 1).hex()[:size]


@contextlib.contextmanager
def repeatable(seed=0):
    """Seeds ids, keys and nonces, so that a store has the same bytes in every run."""
    draw, nanoseconds = random.Random(seed).randbytes, itertools.count(2**60, 10**6).__next__
    with (
        patch("os.urandom", draw),
        patch("random._urandom", draw),
        patch("time.time_ns", nanoseconds),
    ):
        yield


def drain(store):
    """Tick until nothing is due. Returns how many values and streams expired."""
    values = streams = 0
    while True:
        report = store.tick()
        values, streams = values + report.values, streams + report.streams
        if not report.more:
            return values, streams


def python(code, *args, **options):
    """Start `code` in a new interpreter, with its arguments in sys.argv[1:]."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(
        command, **{"stdout": subprocess.PIPE, "text": True, "cwd": ROOT, **options}
    )


def output_of(code, *args, **options):
    with python(code, *args, **options) as process:
        output = process.communicate()[0]
    assert process.returncode == 0
    return output
