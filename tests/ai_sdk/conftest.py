import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest
import uvicorn

from ebbstore import AsyncStore
from tests.ai_sdk.host import routes
from tests.ai_sdk.pages import Page
from tests.aio.fixtures import astore  # noqa: F401
from tests.conftest import require
from tests.servers import eventually

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def start_node():
    started = {}

    def start(package):
        require(shutil.which("node"), "Node")
        require((HERE / "node_modules" / package).exists(), "`npm install` in tests/ai_sdk")
        if package not in started or started[package].poll() is not None:
            started[package] = subprocess.Popen(
                ["node", HERE / "pages.js", package],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="utf-8",
            )
        return started[package]

    yield start
    for process in started.values():
        process.communicate()


@pytest.fixture
def node(start_node, database):
    """Each version of the client meets one database, which halves the runs."""
    return start_node({"sqlite": "ai", "postgres": "ai-6"}[database])


@pytest.fixture
def options():
    """Those of the host's responses. A test overrides them by parametrizing this name."""
    return {}


@pytest.fixture
def api(url, clock, store, options):
    store.conversations.take("chat", "ada")  # so that a test may write before a page opens
    app = routes(AsyncStore(url, clock=clock, scheduler=False), **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/api/chat"
        server.should_exit = True
        thread.join()


@pytest.fixture
def open_page(node, api):
    pages = []

    def open_page(**options):
        pages.append(Page(node, api, **options))
        return pages[-1]

    yield open_page
    for page in pages:
        page.close()


@pytest.fixture
def claim(store):
    return lambda: eventually(lambda: store.submissions.claim("worker"))
