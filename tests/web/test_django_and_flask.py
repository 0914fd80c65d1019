"""The manual's apps under their real servers, with a store that was opened before the fork."""

import json
import os
import socket
import subprocess
import sys

import httpx
import pytest

from ebbstore import Store
from tests.support import ROOT

PRELOADED = ["gunicorn", "--preload", "--workers=2", "--threads=4", "--bind=fd://{fd}"]
SERVERS = {
    "flask": [*PRELOADED, "tests.web.wsgi_apps:flask()"],
    "django": [*PRELOADED, "tests.web.wsgi_apps:django()"],
    "django on asgi": ["uvicorn", "--fd={fd}", "--factory", "tests.web.wsgi_apps:django_asgi"],
}


@pytest.fixture(params=SERVERS)
def client(request, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [each.format(fd=listener.fileno()) for each in SERVERS[request.param]]
        env = {**os.environ, "PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
        options = {"cwd": tmp_path, "env": env, "pass_fds": [listener.fileno()]}
        with subprocess.Popen([sys.executable, "-m", *command], **options) as server:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            try:
                with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                    yield client
            finally:
                server.terminate()


def events(lines):
    return (
        json.loads(line[6:]) for line in lines if line.startswith("data: ") and "[DONE]" not in line
    )


def test_a_chat_streams_and_resumes(client, tmp_path):
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    with (
        client.stream("POST", "/api/chat", json={"id": "chat", "messages": [message]}) as response,
        Store(tmp_path / "chat.db") as store,
    ):
        assert response.headers["content-type"].startswith("text/event-stream")
        chunks = events(response.iter_lines())
        attempt = store.submissions.claim("worker")
        stream = attempt.stream()
        stream.append("Hel")
        assert next(each["delta"] for each in chunks if "delta" in each) == "Hel"  # before its end
        stream.append("lo")
        attempt.complete()
        assert [each.get("delta") or each["type"] for each in chunks][::3] == ["lo", "finish"]
    for _ in range(4):  # whichever process answers
        assert [m["parts"][0]["text"] for m in client.get("/api/chat/chat").json()] == [
            "Hi",
            "Hello",
        ]
    path = f"/answers/{attempt.submission.id}"
    lines = client.get(path).text.splitlines()
    after_one = [line[4:] for line in lines if line.startswith("id: ")][1]
    rest = client.get(path, headers={"Last-Event-ID": after_one}).text.splitlines()
    assert list(events(rest)) == ["lo", {"state": "completed", "error": None}]
    assert client.get("/answers/" + "0" * 32).status_code == 404
    refused = client.post("/api/chat", content="{", headers={"content-type": "application/json"})
    assert (refused.status_code, refused.text) == (400, "The body is not JSON.")
