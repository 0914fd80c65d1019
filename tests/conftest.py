"""A test that takes `url`, `store` or `open_store` runs on both databases.

Mark it `sqlite_only` or `postgres_only` where it is about one of them. `matrix.py` says which
are left to `make soak`. With EBBSTORE_PGBOUNCER=1, its PostgreSQL URL leads through PgBouncer in
transaction mode.
"""

import contextlib
import gc
import importlib.util
import os
import tempfile
from pathlib import Path

import pytest

from ebbstore import Store
from tests import matrix
from tests.servers import PgBouncer, Postgres
from tests.support import ROOT, Clock

MEMORY = "/dev/shm"


def require(found, what):
    """Skip without a program, except in CI, where that would hide tests."""
    if not found:
        (pytest.fail if os.environ.get("EBBSTORE_REQUIRE_SERVERS") else pytest.skip)(
            f"needs {what}"
        )


def memory_has_room():
    """A container's is often small, or cannot hold the library that the power cuts compile."""
    if not os.access(MEMORY, os.W_OK):
        return False
    volume = os.statvfs(MEMORY)
    return volume.f_bavail * volume.f_frsize > 4 * 2**30 and not volume.f_flag & os.ST_NOEXEC


def pytest_configure(config):
    """Temporary files go to memory, where a sync costs nothing, unless TMPDIR names a place."""
    if matrix.CHOSEN not in ("quick", "full", "sqlite", "pooler"):
        raise pytest.UsageError("EBBSTORE_MATRIX must be quick, full, sqlite or pooler.")
    if matrix.CHOSEN != "full" and "TMPDIR" not in os.environ and memory_has_room():
        os.environ["EBBSTORE_DISK"] = tempfile.gettempdir()
        os.environ["TMPDIR"] = tempfile.tempdir = MEMORY


def pytest_collection_modifyitems(config, items):
    def included(item):
        if not item.path.is_relative_to(ROOT / "tests"):
            return True
        database = item.callspec.params.get("database") if hasattr(item, "callspec") else None
        return matrix.includes(
            item.path.relative_to(ROOT / "tests").as_posix(),
            item.originalname,
            on_postgres=database == "postgres" or "postgres" in item.fixturenames,
            only_there=database is None or item.get_closest_marker("postgres_only"),
        )

    config.hook.pytest_deselected(items=[item for item in items if not included(item)])
    items[:] = filter(included, items)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every framework that the tests import


def pytest_generate_tests(metafunc):
    if "database" in metafunc.fixturenames:
        only = [
            n for n in ("sqlite", "postgres") if metafunc.definition.get_closest_marker(f"{n}_only")
        ]
        metafunc.parametrize("database", only or ["sqlite", "postgres"])


@pytest.fixture(scope="session")
def postgres():
    require(Postgres.programs() and importlib.util.find_spec("psycopg"), "PostgreSQL")
    with contextlib.closing(Postgres()) as server:
        if os.environ.get("EBBSTORE_PGBOUNCER"):
            require(PgBouncer.program(), "PgBouncer")
            server.pooler = PgBouncer(server)
        yield server


@pytest.fixture
def tmp_path(tmp_path, request):
    """On a real disk, for the tests that are about files."""
    disk = os.environ.get("EBBSTORE_DISK")
    if disk and request.path.parent.name in ("log", "faults"):
        with tempfile.TemporaryDirectory(dir=disk, ignore_cleanup_errors=True) as folder:
            yield Path(folder).resolve()
    else:
        yield tmp_path


@pytest.fixture
def url(database, tmp_path, request):
    if database == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgres").new_url()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_store(url, clock):
    """Opens the test's store, on the test's clock and with no scheduler unless told otherwise."""
    opened = []

    def open_store(**options):
        opened.append(Store(url, **{"clock": clock, "scheduler": False, **options}))
        return opened[-1]

    yield open_store
    for store in opened:
        store.close()


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def anyio_backend():
    return "asyncio"
