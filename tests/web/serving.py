"""A web server in a process group of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.servers import eventually
from tests.support import ROOT


@contextlib.contextmanager
def serving(*args, workers=1, cwd=ROOT, **env):
    """Runs Python with these arguments, and gives the process once each worker has started."""
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, *map(str, args)],
            cwd=cwd,
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        output = Path(log.name).read_text

        def started():
            assert process.poll() is None, output()
            text = output()
            return "Uvicorn running" in text and text.count("startup complete") >= workers

        try:
            eventually(started, 120, "the server")
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(output())
        assert "Traceback" not in output()
