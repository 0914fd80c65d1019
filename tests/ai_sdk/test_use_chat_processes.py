"""The real client, while real workers and servers come and go."""

import signal
from contextlib import closing

import pytest

from ebbstore import Store
from tests.ai_sdk.host import EXAMPLE
from tests.ai_sdk.pages import INTERRUPTED, Page, said
from tests.servers import eventually, free_port
from tests.support import python
from tests.web.serving import serving

DOOMED_WORKER = """
    import sys, threading
    from ebbstore import Store, Worker
    from tests.support import Clock

    def handle(attempt):
        stream = attempt.stream()
        stream.emit("tool_call", {"call_id": "1", "tool": "search", "arguments": {}})
        stream.append("Once up")
        threading.Event().wait()

    Worker(Store(sys.argv[1], clock=Clock()), handle).run()
"""


def test_a_retry_after_a_killed_worker_doubles_no_text(open_page, url, store, clock, claim):
    page = open_page().send("A story")
    with python(DOOMED_WORKER, url) as worker:
        try:
            page.shows("A story", "Once up")
        finally:
            worker.kill()
    clock.advance(minutes=1)
    assert store.submissions.reconcile().requeued == 1
    stream = (attempt := claim()).stream()
    stream.append("Once upon ")
    page.shows("A story", "Once upon ")
    stream.append("a time.")
    attempt.complete()
    view = page.done()
    assert view["messages"][1]["parts"] == [
        {"type": "text", "text": "Once upon a time.", "state": "done"}
    ]
    assert (len(view["messages"]), view["status"], view["errors"]) == (2, "ready", [INTERRUPTED])


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_shutdown_does_not_pass_for_a_finished_answer(node, url, how):
    port = free_port()
    command = "-m", "tests.ai_sdk.host", url, port
    with (
        Store(url) as store,
        serving(*command) as server,
        closing(Page(node, f"http://127.0.0.1:{port}/api/chat")) as page,
    ):
        page.send("Q")
        attempt = eventually(lambda: store.submissions.claim("worker"))
        (stream := attempt.stream()).append("half, ")
        page.shows("Q", "half, ")
        server.send_signal(how)
        server.wait(60)
        view = page.until(lambda view: view["finishes"])
        assert (view["status"], view["finishes"]) == ("error", [None])
        assert (view["errors"][0] == INTERRUPTED) == (how == signal.SIGTERM)
        stream.append("and the rest")
        attempt.complete()
        with serving(*command):
            view = page.done()
        assert (said(view["messages"]), view["status"]) == (["Q", "half, and the rest"], "ready")


@pytest.mark.sqlite_only
def test_the_manuals_backend_answers(node, tmp_path):
    (tmp_path / "backend.py").write_text(EXAMPLE)
    port = free_port()
    with serving("-m", "uvicorn", "backend:app", "--port", port, cwd=tmp_path):
        view = Page(node, f"http://127.0.0.1:{port}/api/chat").send("Hello").done()
    tool, text = view["messages"][1]["parts"]
    assert (tool["type"], tool["state"]) == ("tool-count", "output-available")
    assert tool["input"] is tool["output"] is None
    assert (text["text"], view["finishes"]) == ("That has 5 characters.", ["stop"])
