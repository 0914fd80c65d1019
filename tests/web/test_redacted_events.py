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
        assert brief(await each.take(1)) == [("message", None, REMOVED)]
