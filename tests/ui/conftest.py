import contextlib
import http.client
import threading
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import pytest

from ebbstore import Store
from ebbstore.ui.server import Server
from tests import matrix
from tests.browser import page  # noqa: F401
from tests.bucket.conftest import seaweed, seaweed_server  # noqa: F401
from tests.support import Clock


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def text(self):
        return self.body.decode()


class Ui:
    """A server in a thread, and its client."""

    def __init__(self, url, values):
        self._store = Store(url, values=values, read_only=True)
        self._server = Server(self._store, 0)
        self.link = self._server.link
        self._thread = threading.Thread(target=self._server.run)
        self._thread.start()

    def url(self, path, **arguments):
        return f"{self.link}{path}?{urlencode(arguments)}"

    def get(self, path="", **arguments):
        return self.request("GET", f"{urlsplit(self.link).path}{path}?{urlencode(arguments)}")

    def request(self, method, path, **headers):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.link).netloc)) as client:
            client.request(method, path, headers=headers)
            response = client.getresponse()
            return Answer(response.status, response.headers, response.read())

    def close(self):
        self._server.stop()
        self._thread.join()
        self._store.close()


@pytest.fixture
def clock():
    """The ui takes the real time."""
    return Clock(datetime.now(UTC))


@pytest.fixture
def values(database, request):
    """In the full matrix, PostgreSQL has its values in a bucket."""
    if matrix.CHOSEN == "full" and database == "postgres":
        return request.getfixturevalue("seaweed").new_url()
    return None


@pytest.fixture
def open_store(open_store, values):
    return partial(open_store, values=values)


@pytest.fixture
def open_ui(url, values, store):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Ui(url, values)))


@pytest.fixture
def ui(open_ui):
    return open_ui()


@pytest.fixture
def tab(page):  # noqa: F811
    """Fails the test at a script's error."""
    errors = []
    page.context.on("weberror", lambda error: errors.append(error.error))
    page.context.set_default_timeout(15_000)
    yield page
    assert errors == []
