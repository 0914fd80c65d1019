"""The ui quotes no text that a guardrail has not passed."""

import asyncio

import pytest

from ebbstore import AsyncStore
from tests.cli.test_withheld_text import CARD, HANDLERS, blocked


@pytest.mark.parametrize("handler", HANDLERS)
def test_no_page_shows_a_blocked_answer(url, values, store, ui, handler):
    async def run():
        async with AsyncStore(url, values=values, scheduler=False) as opened:
            return await blocked(opened, handler)

    id = asyncio.run(run()).id
    pages = [ui.get("conversation", name="chat"), ui.get("submission", id=id)]
    assert [page.status for page in pages] == [200, 200]
    for entry in store.conversations.timeline("chat", hidden=True):
        if entry.purpose != "traceback":
            pages.append(ui.get("value", id=entry.ref.id))
    assert not [page for page in pages if CARD in page.text]
