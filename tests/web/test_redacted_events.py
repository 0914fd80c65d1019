"""A page that follows a conversation replaces what is redacted."""

import pytest

from tests.web.test_conversation_events import NAME, brief, connect  # noqa: F401

pytestmark = pytest.mark.anyio
REMOVED = "[This message was removed.]"


async def test_an_open_page_and_a_new_one_get_the_placeholder(astore, connect):  # noqa: F811
    id = (await astore.messages.append(NAME, "user", "Hunter2")).id
    page = await connect()
    assert brief(await page.take(1)) == [("message", None, "Hunter2")]
    await astore.conversations.redact(NAME, id)
    for each in page, await connect():
        assert brief(events := await each.take(1)) == [("message", None, REMOVED)]
        assert events[0].data["redacted"] is True


async def test_a_page_gets_an_entry_again_with_its_notes(astore, connect):  # noqa: F811
    id = (await astore.messages.append(NAME, "assistant", "Hello")).id
    page = await connect()
    assert (await page.take(1))[0].data["notes"] is None
    await astore.conversations.annotate(NAME, id, {"thumb": "up"})
    for each in page, await connect():
        assert (await each.take(1))[0].data["notes"] == {"thumb": "up"}
