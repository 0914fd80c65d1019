"""A claim takes as many round trips beside a flood, or among many owners, as in an empty store."""

import pytest

from tests.harness.faults import inject
from tests.queue.test_group_costs import Costs


def send(store, owners):
    with store.batch():
        for name, owner in owners.items():
            store.conversations.update(name, owner=owner)
            store.submissions.admit(name, "go")


@pytest.mark.parametrize("alone", [True, False], ids=["alone", "after another's commit"])
@pytest.mark.parametrize("crowd", ["one owner at its limit", "many owners"])
def test_a_crowd_adds_no_round_trip(open_store, database, monkeypatch, crowd, alone):
    inject(monkeypatch, "watcher look", lambda *_: False)
    store, other = open_store(), open_store()
    costs, is_flood = Costs(monkeypatch, store, database), crowd != "many owners"

    def cost_of_a_claim(name):
        if not alone:
            other.messages.append("elsewhere", "user", "hello")
        costs.clear()
        attempt = store.submissions.claim("worker")
        cost = costs["commits"], costs["reads"], costs["trips"] + costs["statements"]
        assert attempt.submission.conversation == name
        attempt.complete()
        return cost

    store.queues.set("default", per_owner=1)
    for name in "first", "second":
        send(store, {name: "ann"})
        empty = cost_of_a_claim(name)
    send(store, {f"chat {n}": "flood" if is_flood else f"owner {n}" for n in range(300)})
    store.submissions.claim("worker")
    send(store, {"third": "ann"})
    assert cost_of_a_claim("third" if is_flood else "chat 1") == empty
    assert empty[:2] == (1, 0) and 0 < empty[2] <= (3 if database == "postgres" else 20)
