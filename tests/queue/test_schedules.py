"""Each time of a schedule admits one submission."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from ebbstore import Conflict, Erased, InvalidInput
from tests.support import drain, noise

HOUR = timedelta(hours=1)


def work(store):
    drain(store)
    while attempt := store.submissions.claim("worker", queues=["default", "slow"]):
        attempt.complete()


def test_a_time_admits_the_message_with_its_options(store, clock):
    message = {"task": noise(9000)}
    options = {"queue": "slow", "priority": -1, "max_attempts": 2, "meta": {"by": "cron"}}
    made = store.schedules.set("digest", "chat", message, cron="0 * * * *", **options)
    assert store.next_due() == made.due and store.schedules.list() == [made]
    work(store)
    assert not store.submissions.list()
    clock.now = made.due
    work(store)
    (sent,) = store.submissions.list()
    assert store.values.read(sent.message) == message
    assert {name: getattr(sent, name) for name in options} == options
    (listed,) = store.schedules.list()
    assert (listed.due, listed.last) == (made.due + HOUR, sent.id)
    assert store.audit.verify().ok


def test_many_stores_that_tick_admit_one(store, open_store, clock):
    store.schedules.set("s", "chat", "go", cron="* * * * *")
    stores = [open_store() for _ in range(4)]
    for number in range(1, 6):
        clock.advance(minutes=1)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda each: each.tick(), stores))
        work(store)
        assert len(store.submissions.list()) == number


def test_downtime_gives_one_late_run_and_none_piles_up(store, clock):
    store.schedules.set("s", "chat", "go", cron="* * * * *")
    for _ in range(3):
        clock.advance(days=1)
        drain(store)
    assert len(store.submissions.list()) == 1
    store.conversations.abort("chat")
    drain(store)
    assert len(store.submissions.list()) == 1
    clock.advance(minutes=1)
    drain(store)
    assert [each.state for each in store.submissions.list()] == ["aborted", "queued"]


@pytest.mark.parametrize(
    ("day", "cron", "times"),
    [
        ((3, 27), "30 2 * * *", ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]),
        ((10, 30), "30 2 * * *", ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]),
        (
            (10, 31),
            "30 * * * *",
            ["31 00:30+0200", "31 01:30+0200", "31 02:30+0200", "31 02:30+0100"],
        ),
    ],
)
def test_daylight_saving_neither_skips_nor_doubles_a_run(store, clock, day, cron, times):
    zone = ZoneInfo("Europe/Paris")
    clock.now = datetime(2027, *day, tzinfo=zone).astimezone(UTC)
    store.schedules.set("s", "chat", "go", cron=cron, tz="Europe/Paris")
    while len(found := store.submissions.list()) < len(times):
        clock.advance(minutes=30)
        work(store)
    assert [f"{each.at.astimezone(zone):%d %H:%M%z}" for each in found] == times


def test_setting_it_again_changes_nothing_and_loses_no_run(store, clock):
    made = store.schedules.set("s", "chat", "go", cron="0 9 * * *")
    clock.advance(days=2)
    before = store.audit.position()
    assert store.schedules.set("s", "chat", "go", cron="0 9 * * *") == made
    assert store.audit.position() == before
    assert store.schedules.set("s", "other", "new", cron="0 9 * * *").due == made.due
    store.conversations.erase("chat")
    work(store)
    assert [(s.conversation, s.message.preview) for s in store.submissions.list()] == [
        ("other", "new")
    ]
    store.schedules.delete("s"), store.schedules.delete("s")
    assert store.schedules.list() == [] and store.audit.verify().ok


def test_it_keeps_its_conversation_and_is_erased_with_it(store, clock):
    store.conversations.update("chat", owner="ann")
    store.conversations.retain("chat", HOUR)
    store.schedules.set("s", "chat", "go", cron="0 0 29 2 *")
    clock.advance(days=2)
    drain(store)
    assert store.conversations.get("chat") and not store.conversations.list(idle_since=clock())
    with pytest.raises(Conflict):
        store.conversations.erase("chat", idle_since=clock())
    store.conversations.erase_owner("ann")
    assert store.schedules.list() == [] and store.audit.verify().ok
    with pytest.raises(Erased):
        store.schedules.set("s", "chat", "go", cron="0 0 * * *")


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"cron": "0 25 * * *"}, "hour"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"tz": "Paris"}, "Europe/Paris"),
    ],
)
def test_a_bad_time_is_named_and_changes_nothing(store, wrong, named):
    made = store.schedules.set("s", "chat", "go", cron="0 9 * * *")
    with pytest.raises(InvalidInput, match=named):
        store.schedules.set("s", "chat", "new", **{"cron": "0 8 * * *", **wrong})
    assert store.schedules.list() == [made]
