"""Turns across several queues and after a fork, and a rate that changes."""

from datetime import timedelta

import pytest

from ebbstore import Attachment, Worker
from tests.support import sql

MINUTE = timedelta(minutes=1)


def send(store, owner, *names, **options):
    for name in names:
        store.conversations.update(name, owner=owner)
        store.submissions.admit(name, "go", **options)


def work(store, **options):
    done = []
    while attempt := store.submissions.claim("worker", **options):
        done.append(attempt.submission.conversation)
        attempt.complete()
    return done


@pytest.mark.parametrize("by_worker", [False, True])
def test_a_flood_in_one_queue_holds_up_no_other_owner_in_another(store, by_worker):
    send(store, "ann", "a1", "a2", "a3", queue="bulk")
    send(store, "ann", "a4")
    send(store, "bob", "b1")
    queues, done = ["default", "bulk"], []
    if by_worker:
        Worker(store, lambda it: done.append(it.submission.conversation), queues=queues).drain()
    assert (done if by_worker else work(store, queues=queues)) == ["a1", "b1", "a2", "a3", "a4"]


def test_an_owner_s_oldest_goes_first_whichever_queue_its_turn_came_in(store):
    send(store, "ann", "early", queue="bulk")
    work(store, queues=["bulk"])
    send(store, "ann", "a1", queue="bulk")
    send(store, "ann", "a2")
    send(store, "bob", "b1", queue="bulk")
    assert work(store, queues=["default", "bulk"]) == ["a1", "b1", "a2"]


def test_erasing_an_owner_leaves_no_share_even_if_its_chats_went_before(store, url):
    send(store, "ann", "a1")
    work(store, queues=["default", "bulk"])
    store.conversations.erase("a1")
    assert sql(url, "SELECT count(*) FROM shares") == [(2,)]
    store.conversations.erase_owner("ann")
    assert sql(url, "SELECT count(*) FROM shares") == [(0,)]


def test_a_claim_is_a_turn_in_each_queue_that_it_names(store):
    for named, first in (["bulk"], "ann"), (["default", "bulk"], "bob"):
        send(store, f"ann {first}", f"early {first}", queue="bulk")
        work(store, queues=named)
        for owner in "ann", "bob":
            send(store, f"{owner} {first}", f"{owner} {first}")
        assert work(store)[0] == f"{first} {first}"


def test_a_fork_s_copy_of_a_turn_takes_no_owner_s_turn(store):
    send(store, "ann", "chat", attachments=[Attachment(b"png")])
    work(store)
    store.conversations.fork("chat", "copy")
    assert store.audit.verify().problems == ()


def test_a_shorter_period_holds_from_when_it_is_set(store, clock):
    store.queues.set("default", rate=(2, timedelta(days=1)))
    send(store, "ann", "early")
    work(store)
    store.queues.set("default", rate=(2, MINUTE))
    send(store, "ann", *"abcdefg")
    for expected in 1, 2, 2, 2:
        assert len(work(store)) == expected
        clock.advance(minutes=1)
        store.audit.rebuild()
