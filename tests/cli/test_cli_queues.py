"""`queues`, `schedules`, and what `stats` says of limits."""

from datetime import UTC, datetime, timedelta

import pytest

ESCAPE = "\x1b[2J[bold]"


@pytest.fixture
def clock(clock):
    clock.now = datetime.now(UTC)  # since a rate is judged by the real time
    return clock


def test_a_store_with_neither_says_so(cli, store, url):
    for command, note in ("queues", "No queue has a limit."), ("schedules", "No schedules."):
        told = cli(command, url)
        assert (told.status, (told.out + told.err).strip()) == (0, note)
        assert cli(command, url, "--json").records == []


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("paused", True, "paused; work is held back by its pause"),
        ("concurrency", 1, "1 at once; work is held back by its concurrency limit"),
        ("per_owner", 1, "1 for each owner; work is held back by its per_owner limit"),
        (
            "rate",
            (1, timedelta(hours=2)),
            "1 start in 2 hours; work is held back by its rate limit",
        ),
    ],
)
def test_queues_and_stats_name_the_limit_that_holds_work_back(cli, store, url, limit, value, words):
    store.queues.set("gpu", **{limit: value})
    assert cli("queues", url).out == f"gpu: {words.partition(';')[0]}\n"
    for chat in "ab":
        store.submissions.admit(chat, "go", queue="gpu")
        store.submissions.claim("worker", queues=["gpu"])
    before = store.audit.position()
    assert cli("queues", url).out == f"gpu: {words}\n"
    assert words.partition("; ")[2] in " ".join(cli("stats", url).out.split())
    (listed,), (stats,) = (cli(command, url, "--json").records for command in ("queues", "stats"))
    assert (listed["name"], listed["held_by"], stats["queues"][0]["held_by"]) == (
        "gpu",
        *[limit] * 2,
    )
    assert listed[limit] == ([1, 7200] if limit == "rate" else value)
    assert store.audit.position() == before
    store.queues.set("gpu")
    assert "held back" not in cli("stats", url).out


def test_schedules_are_listed_by_name_with_their_next_time(cli, store, url):
    store.schedules.set("weekly", "chat", {"task": "sum up"}, cron="0 9 * * 1", tz="Asia/Tokyo")
    made = store.schedules.set("leap", "other", "go", cron="0 0 29 2 *", priority=2)
    leap, weekly = cli("schedules", url).out.splitlines()
    assert leap.startswith("leap: 0 0 29 2 * (UTC), next in ") and leap.endswith(", to other")
    assert weekly.startswith("weekly: 0 9 * * 1 (Asia/Tokyo), next in ")
    leap, weekly = cli("schedules", url, "--json").records
    assert (datetime.fromisoformat(leap["due"]), leap["priority"]) == (made.due, 2)
    assert (weekly["message"], weekly["last"]) == ({"task": "sum up"}, None)


@pytest.mark.parametrize("command", ["queues", "schedules", "stats", "log"])
def test_names_stay_text(cli, store, url, command):
    store.queues.set(ESCAPE, paused=True)
    store.submissions.admit(ESCAPE, "go", queue=ESCAPE)
    store.schedules.set(ESCAPE, ESCAPE, ESCAPE, cron="0 0 * * *")
    told = cli(command, url)
    assert told.status == 0 and "[2J[bold]" in told.out and "\x1b" not in told.out
