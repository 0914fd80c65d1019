"""What 0.2.0's adapters stored can be found and redacted, and goes on."""

import os
import re
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from ebbstore import AsyncStore
from tests.releases import adapters_0_2 as old
from tests.support import Clock
from tests.turns.test_redacted_turns import holders

pytestmark = [pytest.mark.anyio, pytest.mark.sqlite_only]


async def test_a_text_leaves_every_framework_s_history(tree, url, tmp_path):
    command = [sys.executable, old.__file__, url, tmp_path / "read.json"]
    subprocess.run(command, cwd=tree, env={**os.environ, "PYTHONPATH": str(tree)}, check=True)
    async with AsyncStore(url, clock=Clock(datetime.now(UTC)), scheduler=False) as store:
        seal = (await store.audit.verify()).seal
        for text in "deployed", old.LOG.splitlines()[-1], "second":
            hits = await store.conversations.search(text, outputs=True)
            hits = [hit for hit in hits if hit.conversation != "waiting"]  # its run needs them
            assert hits
            for hit in hits:
                await store.conversations.redact(hit.conversation, hit.entry.id)
            histories = await old.histories(store)
            for line in histories["claude"]:
                del line["uuid"]  # which is the text there
            left = [str(histories)]
            for name in {hit.conversation for hit in hits}:
                left += await holders(store, text, name)
            assert not re.findall(rf".{{0,60}}\b{text}\b", "\n".join(left))  # not in "seconds"
        await old.speak(store, "third")
        await store.submissions.admit("turns", "third")
        await old.work(store, [])
        assert all("third" in str(each) for each in (await old.histories(store)).values())
        assert (await store.audit.verify(seal)).ok
