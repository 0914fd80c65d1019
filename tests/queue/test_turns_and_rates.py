"""Turns across several queues and after a fork, and a rate that changes."""

from datetime import timedelta

import pytest

from ebbstore import Attachment, Worker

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


def test_a_turn_in_another_queue_counts_only_for_a_claim_that_names_it(store):
    for queues, first in (["default"], "ann"), (["default", "bulk"], "bob"):
        send(store, f"ann {first}", f"early {first}", queue="bulk")
        work(store, queues=["bulk"])
        for owner in "ann", "bob":
            send(store, f"{owner} {first}", f"{owner} {first}")
        assert work(store, queues=queues)[0] == f"{first} {first}"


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
