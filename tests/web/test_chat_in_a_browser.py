"""examples/chat in Chromium, under uvicorn with two workers."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from ebbstore import Store
from tests.browser import page  # noqa: F401
from tests.servers import eventually, free_port
from tests.web.client import AWKWARD_CHUNKS
from tests.web.serving import serving

PROMPT = "<img src=x onerror=alert(1)> data: é\n  second line "
HALF = PROMPT + "".join(f"{n} " for n in range(20))
WHOLE = HALF + "".join(f"\r\n{n}" for n in range(20))

# Notes each event that the page's own EventSource delivers.
SPY = """
    window.seen = [];
    window.EventSource = class extends EventSource {
        constructor(url) {
            super(url);
            for (const name of ["reset", "end"]) this.addEventListener(name, () => seen.push(name));
        }
    };
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("chat"), free_port()
    path, gate = folder / "chat.db", folder / "gate"
    command = ["-m", "uvicorn", "tests.web.gated_chat:app", "--port", port, "--workers", 2]
    patience = ["--timeout-worker-healthcheck", 120]
    with (
        serving(*command, *patience, workers=2, CHAT_STORE=path, CHAT_GATE=gate) as process,
        Store(path, scheduler=False) as store,
    ):
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{port}", store=store, gate=gate, pid=process.pid
        )


@pytest.fixture
def chat(server, page):  # noqa: F811
    server.gate.unlink(missing_ok=True)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.add_init_script(SPY)
    page.goto(server.url)
    yield page
    assert errors == []


def ask(chat):
    chat.get_by_label("Message").fill(PROMPT)
    chat.evaluate("() => { for (const _ of [1, 2]) document.forms[0].requestSubmit() }")
    wait_for_answer(chat, HALF)
    return chat.evaluate("localStorage.chat")


def wait_for_answer(chat, text):
    eventually(lambda: chat.locator(".answer").all_text_contents() == [text], 60, "the answer")


def test_a_double_send_and_a_reload_in_mid_answer_give_one_exact_answer(server, chat):
    name = ask(chat)
    chat.reload()
    wait_for_answer(chat, HALF)
    server.gate.touch()
    chat.wait_for_selector("[data-state=completed]")
    assert chat.locator(".answer").all_text_contents() == [WHOLE]
    assert chat.locator(".question").all_text_contents() == [PROMPT]
    assert chat.locator("img").count() == 0
    kinds = [entry.kind for entry in server.store.conversations.timeline(name)]
    assert kinds == ["submission", "output", "stream"]


def test_a_killed_worker_restarts_the_answer_once_without_doubling(server, chat):
    name = ask(chat)
    (claim,) = [e for e in server.store.audit.replay(name) if e.topic == "ebb.submission.claimed"]
    # The process that holds the connection goes too, so that EventSource has to resume.
    sender = server.gate.with_name("sender").read_text()
    for pid in {int(claim.data["owner"].rpartition(":")[2]), int(sender)}:
        assert os.getpgid(pid) == server.pid
        os.kill(pid, signal.SIGKILL)
    chat.get_by_text("Restarted: attempt 2").wait_for(timeout=60_000)
    server.gate.touch()
    chat.wait_for_selector("[data-state=completed]")
    assert chat.locator(".answer").all_text_contents() == [WHOLE]
    assert chat.evaluate("seen") == ["reset", "end"]
    kinds = [entry.kind for entry in server.store.conversations.timeline(name)]
    assert kinds == ["submission", "output", "stream", "stream"]


def test_attach_abort_open_the_full_output_and_delete(server, chat):
    data = b"<script>alert(1)</script>" * 1000
    chat.get_by_label("Attachments").set_input_files(
        [{"name": "<b>é.html", "mimeType": "text/html", "buffer": data}]
    )
    name = ask(chat)
    chat.get_by_role("button", name="Stop").click()
    chat.wait_for_selector("[data-state=aborted]")
    assert chat.locator(".answer").all_text_contents() == [HALF]

    with chat.expect_download() as download:
        chat.get_by_role("link", name="<b>é.html").click()
    assert Path(download.value.path()).read_bytes() == data

    output = server.store.conversations.timeline(name, full=True)[1]
    chat.locator("summary").click()
    assert chat.locator("pre").text_content() == output.ref.preview != output.value
    with chat.expect_popup() as popup:
        chat.get_by_role("link", name="Open the full output").click()
    popup.value.wait_for_load_state()
    assert popup.value.locator("body").text_content() == output.value
    turn = chat.locator("article").get_attribute("id")
    for path in (f"outputs/{output.id}", f"messages/{turn}/answer", f"messages/{turn}/files/0"):
        assert chat.request.get(f"{server.url}/chats/another/{path}").status == 404

    chat.on("dialog", lambda dialog: dialog.accept())
    with chat.expect_navigation():
        chat.get_by_role("button", name="Delete chat").click()
    assert server.store.conversations.get(name) is None
    assert chat.request.get(popup.value.url).status == 404
    assert ask(chat) != name
    server.gate.touch()


def test_eventsource_gets_any_text_unchanged_and_stops_after_the_end(server, chat):
    with server.store.streams.start("awkward") as writer:
        for text in AWKWARD_CHUNKS:
            writer.append(text)
    # Never closed here, so only the server can stop it from reconnecting.
    listen = """url => new Promise(done => {
        const events = new EventSource(url), got = [];
        const units = text => text.split("").map(unit => unit.charCodeAt(0));
        events.addEventListener("chunk", event => got.push(units(JSON.parse(event.data))));
        events.addEventListener("end", event => got.push(JSON.parse(event.data).state));
        events.onmessage = () => got.push("forged");
        events.onerror = () => events.readyState === EventSource.CLOSED && done(got);
    })"""
    sent = [memoryview(t.encode("utf-16", "surrogatepass")).cast("H")[1:] for t in AWKWARD_CHUNKS]
    assert chat.evaluate(listen, f"/streams/{writer.id}") == [*map(list, sent), "completed"]
