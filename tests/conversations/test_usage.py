"""Each call of a model counts once, for as long as its owner exists."""

from datetime import timedelta

from ebbstore import Usage
from tests.support import START, drain

DAY = timedelta(days=1)


def spend(store, name, owner, model="small", tokens=10):
    store.conversations.update(name, owner=owner)
    asked = store.submissions.admit(name, "go")
    attempt = store.submissions.claim("worker")
    attempt.count(model, input_tokens=tokens, output_tokens=2, cached_tokens=1)
    attempt.complete()
    return asked


def test_it_sums_by_model_for_an_owner_a_conversation_or_a_period(store, clock):
    spend(store, "a", "ann"), spend(store, "b", "ann", "large"), spend(store, "c", "bob")
    clock.advance(days=1)
    spend(store, "a", "ann", tokens=5)
    large, small = Usage("large", 1, 10, 2, 1), Usage("small", 2, 15, 4, 2)
    assert store.usage() == [large, Usage("small", 3, 25, 6, 3)]
    assert store.usage(owner="ann") == [large, small]
    assert store.usage(conversation="a") == [small]
    assert store.usage(since=START + DAY) == [Usage("small", 1, 5, 2, 1)]
    assert store.usage(owner="ann", until=START + DAY) == [large, Usage("small", 1, 10, 2, 1)]
    assert store.usage(owner="bob", conversation="a") == store.usage(conversation="none") == []


def test_nothing_but_erasing_the_owner_changes_a_bill(store, clock):
    asked = spend(store, "a", "ann")
    clock.advance(days=1)
    spend(store, "b", "ann", "large"), spend(store, "idle", "ann"), spend(store, "c", "bob")

    def bills():
        return store.usage(owner="ann"), store.usage(owner="ann", until=START + DAY)

    before = bills()
    store.conversations.fork("a", "copy")
    store.conversations.rewind("a", to=asked.id)
    store.conversations.redact("a", asked.id)
    assert store.conversations.erase("a").calls_kept == 1
    assert store.conversations.delete_thread("b").calls_kept == 1
    store.conversations.retain("idle", DAY)
    clock.advance(days=2)
    drain(store)
    assert bills() == before and store.audit.verify().ok
    store.audit.rebuild()
    assert bills() == before
    assert [each.id for each in store.conversations.list(owner="ann")] == ["copy"]
    assert not any(each.calls_kept for each in store.conversations.erase_owner("ann"))
    assert bills() == ([], []) and store.usage() == store.usage(owner="bob") != []
    assert "ann" not in repr([event.data.get("owner") for event in store.audit.replay()])
    assert store.stats().conversations == 1 and store.audit.verify().ok


def test_a_call_counts_after_its_attempt_has_lost_the_submission(store):
    asked = store.submissions.admit("chat", "go")
    attempt = store.submissions.claim("worker")
    store.conversations.rewind("chat", to=asked.id)
    attempt.count("small", input_tokens=1, output_tokens=1)
    assert store.usage() == [Usage("small", 1, 1, 1, 0)]
