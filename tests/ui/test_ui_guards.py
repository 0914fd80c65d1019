import contextlib
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ebbstore import Attachment
from ebbstore.cli import main
from tests.servers import Postgres
from tests.support import ROOT, noise

PAGES = "conversations", "conversation", "queue", "submission", "value", "verify", "download"
PAGES += ("", "picture", "chunks", "live.js")


@pytest.mark.sqlite_only
def test_every_page_needs_the_token_and_each_start_has_its_own(ui, open_ui, store):
    store.messages.append("secret", "user", "hello")
    own, other = urlsplit(ui.link).path, urlsplit(open_ui().link).path
    assert re.fullmatch("/[0-9a-f]{32}/", own) and own != other
    for prefix in ("/", "//", other, own[:-2] + "/", own[:-1] + "0/", "/%ff%00/"):
        for page in PAGES:
            answer = ui.request("GET", f"{prefix}{page}?name=secret")
            assert answer.status == 403 and own[1:-1] not in answer.text
    assert ui.request("POST", "/verify").status == 403
    assert "has not been run" in ui.get("verify").text
    answer = ui.get()
    assert "secret" in answer.text and own[1:-1] not in answer.text
    assert answer.headers["Referrer-Policy"] == "no-referrer"
    assert answer.headers["Cache-Control"] == "no-store"
    assert "Set-Cookie" not in answer.headers


@pytest.mark.sqlite_only
def test_only_a_loopback_name_passes_as_the_host(ui):
    path = urlsplit(ui.link).path
    for host in ("localhost:8000", "LOCALHOST", "127.0.0.1:1", "[::1]:8000"):
        assert ui.request("GET", path, Host=host).status == 200
    for host in ("", "a.test", "localhost.a.test", "127.0.0.1.a.test:80", "localhost:80@a.test"):
        answer = ui.request("GET", path, Host=host, **{"X-Forwarded-Host": "localhost"})
        assert answer.status == 403 and "only as 127.0.0.1" in answer.text


def test_the_command_listens_on_loopback_changes_nothing_and_stops_at_an_interrupt(
    store, url, values, clock
):
    clock.advance(days=-8)
    store.outputs.record("c", noise(40_000), tool="read")  # a writer's scheduler would expire it
    store.submissions.admit("c", "hello")
    store.submissions.claim("dead worker")
    seal = store.audit.verify().seal
    command = [
        sys.executable,
        "-m",
        "ebbstore",
        "ui",
        url,
        *(["--values", values] if values else []),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            link = process.stdout.readline().strip()
            assert link.startswith("http://127.0.0.1:")
            with contextlib.suppress(FileNotFoundError):  # Linux lists its sockets
                sockets = Path("/proc/net/tcp").read_text()
                listening = re.findall(rf"(\w+):{urlsplit(link).port:04X} 0+:0000 0A", sockets)
                assert listening == ["0100007F"]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            html = direct.open(link).read().decode()
            assert "overdue by 1 day" in html and "lease ran out" in html
            assert Postgres.PASSWORD not in html
            assert direct.open(f"{link}verify", b"").status == 200
        finally:
            process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out, len(err.splitlines())) == (0, "", 1), err
    assert store.audit.verify().seal == seal


@pytest.mark.sqlite_only
def test_no_page_takes_a_write(ui):
    path = urlsplit(ui.link).path
    for page in set(PAGES) - {"verify"}:
        for method in ("POST", "PUT", "DELETE"):
            assert ui.request(method, path + page).status == 405


@pytest.mark.sqlite_only
def test_a_port_in_use_and_a_missing_extra_are_clear_errors(store, url, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", url, "--port", str(taken.getsockname()[1])]) == 1
    assert "Address already in use" in capsys.readouterr().err
    monkeypatch.delitem(sys.modules, "ebbstore.ui.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["ui", url]) == 1
    assert "needs uvicorn. Install ebbstore's `ui` extra" in capsys.readouterr().err


@pytest.mark.sqlite_only
def test_a_value_is_sent_only_as_a_download_or_as_the_picture_that_it_is(ui, store):
    name = '../a"\r\nSet-Cookie: b=é.html'
    for media_type in ("text/html", "image/svg+xml", "image/png", "text/javascript"):
        ref = store.messages.append("c", "user", Attachment(b"<svg/>", media_type, name)).ref
        for route in ("download", "picture"):
            status, headers, body = ui.get(route, id=ref.id)
            assert (status, body) == (200, b"<svg/>")
            assert headers["Content-Type"] == "application/octet-stream"
            assert re.fullmatch(
                r"attachment; filename\*=UTF-8''[\w%.-]+", headers["Content-Disposition"]
            )
            assert headers["X-Content-Type-Options"] == "nosniff"
            assert "sandbox" in headers["Content-Security-Policy"] and "Set-Cookie" not in headers
    ref = store.messages.append("c", "user", Attachment(b"GIF89a<script>", "text/html")).ref
    assert ui.get("picture", id=ref.id).headers["Content-Type"] == "image/gif"


def test_a_bad_link_gets_a_page_that_names_the_cause(ui, store):
    message, huge = store.messages.append("c", "user", "hello"), "9" * 18
    for page, arguments, status, cause in [
        ("conversation", {}, 400, "has no name"),
        ("conversation", {"name": "typo<b>\0"}, 404, "typo&lt;b&gt;"),
        ("conversation", {"name": "x" * 300}, 400, "256"),
        ("conversation", {"name": "c", "before": "-1"}, 400, "before must be a whole number"),
        ("conversation", {"name": "c", "after": huge}, 200, "Newest"),
        ("conversations", {"active": huge, "token": huge}, 200, "Newest"),
        ("queue", {"view": "done"}, 400, "must be one of"),
        ("queue", {"after": huge}, 200, "There are none"),
        ("submission", {"id": message.id}, 404, "no submission"),
        ("value", {"id": f"{message.id}.1"}, 404, "no value"),
        ("value", {"id": message.ref.id, "offset": huge}, 200, "Download"),
        ("download", {"id": "../store.db"}, 404, "no value"),
        ("chunks", {"id": message.id}, 404, "no stream"),
    ]:
        answer = ui.get(page, **arguments)
        assert (answer.status, cause in answer.text) == (status, True), (page, answer.text[-500:])
