"""Release 0.1.0 itself, from its commit, in a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
from datetime import timedelta

import pytest

from tests.erasure.search import Secrets
from tests.servers import PgBouncer
from tests.support import ROOT, START

COMMIT, COMMIT_0_2 = "e69194f", "b84d9a2"
SERVE = """
    import json, sys, ebbstore
    assert ebbstore.__file__.startswith(sys.argv[1])
    sys.path += sys.argv[2:]
    names = {}
    for line in sys.stdin:
        code, given = json.loads(line)
        names.update(given, result=None)
        try:
            exec(code, names)
        except Exception as error:
            print(json.dumps([type(error).__name__, str(error)]), flush=True)
        else:
            print(json.dumps([None, names["result"]]), flush=True)
"""
OPEN = """
    import os, scene
    from datetime import datetime
    from ebbstore import Store
    from tests.support import Clock
    clock = Clock(datetime.fromisoformat(now))
    store = Store(url, values=values, clock=clock, scheduler=False)
"""
LARGE = {"expired", "output", "erased", "long chunk", "attachment", "held"}
SMALL = {"name", "message", "key", "meta", "chunk", "live chunk"}


class OldError(Exception):
    pass


class Old:
    """One format 1 store, and the process that has it open."""

    def __init__(self, process, url, values):
        self._process, self.url, self.values = process, url, values
        self.secrets = Secrets()

    def run(self, code, **given):
        print(json.dumps([textwrap.dedent(code), given]), file=self._process.stdin, flush=True)
        error, result = json.loads(self._process.stdout.readline())
        if error:
            raise OldError(f"{error}: {result}")
        return result

    def open(self, now=START + timedelta(days=8)):
        url = PgBouncer.bypass(self.url)  # it does not work behind a pooler
        self.run(OPEN, url=url, values=self.values, now=now.isoformat())

    def fill(self):
        self.texts = {k: self.secrets.text(k, 40_000 if k in LARGE else 32) for k in LARGE | SMALL}
        self.open(START)
        self.run("attempt, writer = scene.write(store, clock, texts)", texts=self.texts)
        self.description = self.describe()

    def describe(self):
        return self.run("result = scene.describe(store)")

    def close(self):
        self.run("if 'store' in globals(): store.close()")


def unpack(folder, commit=COMMIT):
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder.resolve()


def serving(python, home, tree, **options):
    """The process behind `Old`. Its ebbstore must be the one under `home`."""
    command = [*python, "-c", textwrap.dedent(SERVE), home, ROOT / "tests/formats", tree]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=tree, **pipes, **options)


def require_commit():
    if subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, check=False).returncode:
        pytest.skip(f"needs the commit {COMMIT}")


def start_old_process(folder):
    tree = unpack(folder)
    return serving([sys.executable], tree, tree, env={**os.environ, "PYTHONPATH": str(tree)})


@pytest.fixture(scope="session")
def old_process(tmp_path_factory):
    require_commit()
    with start_old_process(tmp_path_factory.mktemp("release")) as process:
        yield process


@pytest.fixture(params=["no bucket", "bucket"])
def values(request, tmp_path):
    return (tmp_path / "bucket").as_uri() if request.param == "bucket" else None


@pytest.fixture
def running(old_process, url, values, clock):
    """A filled store, which 0.1.0 still has open."""
    old = Old(old_process, url, values)
    old.fill()
    clock.advance(days=8)
    yield old
    old.close()


@pytest.fixture
def stopped(running):
    running.close()
    return running
