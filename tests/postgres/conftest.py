import contextlib

import pytest

from ebbstore import Store
from tests.postgres.proxy import Proxy
from tests.servers import Postgres


@pytest.fixture
def proxy(postgres, url):
    with contextlib.closing(Proxy(url, postgres.port)) as proxy:
        yield proxy


@pytest.fixture
def remote(proxy, clock):
    """The test's store, as a host behind the proxy sees it."""
    with Store(proxy.url, clock=clock, scheduler=False) as store:
        yield store


@pytest.fixture(scope="module")
def own_server(postgres):
    """A server that a test may stop."""
    with contextlib.closing(Postgres()) as server:
        yield server
