"""Real servers for the tests, on loopback, in temporary folders."""

import contextlib
import glob
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, timeout=30, what="the condition"):
    """Wait for another thread or process. Returns the condition's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return result


class Postgres:
    """Debian's PostgreSQL, run as an unprivileged user."""

    PASSWORD = "dummy-secret"

    @staticmethod
    def programs():
        found = shutil.which("pg_ctl") or max(
            glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None
        )
        return found and Path(found).resolve().parent

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ebb-postgres-"))
        self.port = free_port()
        self.url = f"postgresql://ebb:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._user = {}
        (self.folder / "password").write_text(self.PASSWORD)
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        self._run(
            "initdb", "-U", "ebb", "-A", "md5", "--pwfile=password", "-E", "UTF8", "--no-sync"
        )
        self.start()

    def _run(self, program, *args):
        command = [self.programs() / program, "-D", self.folder / "data", *args]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self._user)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -N 300"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start recovers from the WAL."""
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def new_url(self):
        """A store of its own, in a new schema."""
        return f"{self.url}?schema=test_{os.urandom(6).hex()}"

    def close(self):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop("immediate")
        shutil.rmtree(self.folder)
