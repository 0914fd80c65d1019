"""Commands that share a commit read ahead together, and must still see each other's writes."""

import asyncio
from datetime import timedelta

import pytest

from ebbstore import AsyncStore, Conflict, LeaseLost, LimitExceeded, Limits

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(url, clock):
    async with AsyncStore(url, clock=clock, scheduler=False, limits=Limits(queued=3)) as store:
        yield store
        assert (await store.audit.verify()).problems == ()


def together(*calls):
    return asyncio.gather(*calls, return_exceptions=True)


async def test_admissions_to_a_new_conversation_make_one_and_meet_its_limit(store):
    results = await together(*(store.submissions.admit("chat", str(n)) for n in range(5)))
    assert [isinstance(result, LimitExceeded) for result in results] == [False] * 3 + [True] * 2
    assert [(c.id, c.unsettled) for c in await store.conversations.list()] == [("chat", 3)]


async def test_a_key_is_seen_by_the_next_write(store):
    first, repeat, other = await together(
        *(store.messages.append("chat", "user", text, key="k") for text in "aab")
    )
    assert repeat == first and isinstance(other, Conflict)


async def test_a_write_sees_the_pin_that_made_its_conversation(store):
    await together(store.conversations.pin("chat"), store.messages.append("chat", "user", "hi"))
    assert [(c.pinned, c.entries) for c in await store.conversations.list()] == [(True, 1)]


async def test_a_claim_does_not_take_what_was_just_aborted(store):
    first, second = [await store.submissions.admit(name, "hi") for name in "ab"]
    queue = store.submissions
    _, attempt, nothing = await together(queue.abort(first.id), queue.claim("w"), queue.claim("w"))
    assert (attempt.submission.id, nothing) == (second.id, None)


async def test_only_the_first_outcome_counts_and_later_writes_are_fenced(store):
    submission = await store.submissions.admit("chat", "hi")
    attempt = await store.submissions.claim("w")
    done, *late = await together(attempt.complete(), attempt.fail("x"), attempt.append("a", "hi"))
    assert done is None and [type(error) for error in late] == [LeaseLost] * 2
    assert (await store.submissions.get(submission.id)).state == "completed"


async def test_an_outcome_reaches_a_follow_up_that_has_just_joined(store):
    _, follow_up = [await store.submissions.admit("chat", text) for text in "ab"]
    attempt = await store.submissions.claim("w")
    await together(attempt.join(), attempt.complete())
    assert (await store.submissions.get(follow_up.id)).state == "completed"


async def test_the_oldest_goes_first_when_a_claim_gives_up_on_the_one_before_it(store, clock):
    await store.submissions.admit("a", "late", timeout=timedelta(seconds=1))
    await (await store.submissions.claim("w")).requeue()
    waiting = [await store.submissions.admit(name, "hi") for name in "ab"]
    clock.advance(seconds=2)
    attempts = await together(store.submissions.claim("w"), store.submissions.claim("w"))
    assert [attempt.submission.id for attempt in attempts] == [s.id for s in waiting]
