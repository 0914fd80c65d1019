"""A schedule and a queue's name are users' text, so no file holds them as they are."""

import pytest

from tests.erasure.keys import files_of, key_of, left
from tests.erasure.search import Secrets, contents
from tests.support import drain


@pytest.mark.parametrize("key", [None, b"k" * 32], ids=["no key", "a key"])
def test_they_are_in_no_file_in_plain_text(open_store, url, clock, tmp_path, key):
    secrets, store = Secrets(), open_store(key=key, values=(tmp_path / "values").as_uri())
    queue, meta = secrets.text("queue"), {"by": secrets.text("meta")}
    store.queues.set(queue, per_owner=1)
    messages = {secrets.text("name"): secrets.text("message", size) for size in (40, 9000)}
    for name, message in messages.items():
        store.schedules.set(name, "chat", message, cron="* * * * *", queue=queue, meta=meta)
    for _ in range(2):  # as they were set, and after they have run and the log is merged
        assert secrets.found_in(files_of(url) + contents(tmp_path)) == {}
        clock.advance(minutes=1)
        drain(store)
        store.submissions.claim("worker", queues=[queue]).complete()
    (tmp_path / "backup").mkdir()
    store.backup(tmp_path / "backup" / "copy.db")
    assert secrets.found_in(files_of(url) + contents(tmp_path)) == {}
    assert secrets.found_in(files_of(url) + queue.encode()) == {"queue": 1}
    assert {each.name: each.message for each in store.schedules.list()} == messages


def test_an_erasure_destroys_the_key_of_a_schedule(store, url):
    store.schedules.set("digest", "chat", "private words", cron="* * * * *")
    key = key_of(store, url, "chat")
    assert left(url, key) == 1
    store.conversations.erase("chat")
    assert left(url, key) == 0 and "private words" not in repr(list(store.audit.replay()))
