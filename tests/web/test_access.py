"""The routes that readers copy let only one user reach a chat."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.error import HTTPError

import pytest
from fastapi import Cookie
from fastapi.testclient import TestClient

from ebbstore import Store
from tests.ai_sdk.test_chat_requests import body
from tests.servers import free_port
from tests.test_docs import examples
from tests.web.serving import serving
from tests.web.test_chat_commands import CHAT, call, events


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """The example chat's address and store. It runs in two processes."""
    folder, port = tmp_path_factory.mktemp("chat"), free_port()
    with (
        serving(CHAT / "app.py", "--port", port, workers=2, cwd=folder),
        Store(folder / "chat.db", scheduler=False) as store,
    ):
        yield f"http://127.0.0.1:{port}/chats", store


def status(url, user, method="GET", data=None):
    try:
        response = call(url, method, data, Cookie=f"chat_user={user}")
    except HTTPError as error:
        response = error
    with response:
        return response.status


def test_nobody_can_follow_a_chat_that_another_has_opened(chat):
    url = f"{chat[0]}/opened"
    with call(f"{url}/events", Cookie="chat_user=ada") as page:
        assert status(f"{url}/events", "bob") == status(url, "bob", "DELETE") == 404
        assert status(f"{url}/messages/k", "ada", "PUT", b"text=private") == 200
        assert next(events(page)).data["value"]["content"] == "private"


def test_of_a_follower_and_a_sender_who_race_only_one_gets_in(chat):
    with ThreadPoolExecutor(2) as pool:
        for url in (f"{chat[0]}/race-{n}" for n in range(10)):
            follow = pool.submit(status, f"{url}/events", "bob")
            send = pool.submit(status, f"{url}/messages/k", "ada", "PUT", b"text=private")
            assert {follow.result(), send.result()} == {200, 404}


def test_chats_that_were_only_opened_neither_fill_the_list_nor_hide_the_others(chat):
    url, store = chat
    assert status(f"{url}/used/messages/k", "cy", "PUT", b"text=Email") == 200
    for n in range(120):
        store.conversations.take(f"empty-{n}", "cy")
    assert status(f"{url}/empty/events", "cy") == 200
    with call(url, Cookie="chat_user=cy") as response:
        assert response.read() == b'[{"id":"used","title":"Email"}]'


def test_a_chat_that_is_erased_is_gone_and_can_be_deleted_again(chat):
    url = f"{chat[0]}/gone"
    assert [status(url, "ada", "DELETE") for _ in range(2)] == [200, 200]
    assert status(f"{url}/events", "ada") == 410


def from_cookie(user: str = Cookie()):
    return user


@pytest.fixture
def client_of(tmp_path, monkeypatch):
    """Runs a backend, with a cookie for its sign-in."""

    def client_of(source):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "backend.py").write_text(source)
        names = runpy.run_path("backend.py")
        names["app"].dependency_overrides[names["signed_in"]] = from_cookie
        return TestClient(names["app"])

    return client_of


ADA, BOB = {"Cookie": "user=ada"}, {"Cookie": "user=bob"}


@pytest.mark.parametrize("backend", ["minimal", "quickstart"])
def test_the_short_backends_refuse_another_user(client_of, backend):
    is_minimal = backend == "minimal"
    source = (
        (CHAT / "minimal.py").read_text() if is_minimal else "\n".join(examples("quickstart.md"))
    )
    with client_of(source) as client:
        send = partial(client.post, "/chats/c", json={"text": "private", "key": "k"})
        sent = send(headers=ADA).json()
        answer = f"/answers/{sent['id'] if is_minimal else sent}"
        assert send(headers=BOB).status_code == client.get(answer, headers=BOB).status_code == 409
        if not is_minimal:
            approval = {"signal": "s", "approved": True}
            assert client.post(answer, json=approval, headers=BOB).status_code == 409


def test_the_use_chat_backend_refuses_another_user_before_the_first_message(client_of):
    with client_of("\n".join(examples("serve-usechat.md"))) as client:
        assert client.get("/api/chat/chat", headers=ADA).json() == []
        for method, path in ("GET", ""), ("GET", "/stream"), ("POST", "/stop"):
            assert client.request(method, f"/api/chat/chat{path}", headers=BOB).status_code == 404
        assert client.post("/api/chat", json=body(), headers=BOB).status_code == 404
        assert client.post("/api/chat", json=body(), headers=ADA).status_code == 200
