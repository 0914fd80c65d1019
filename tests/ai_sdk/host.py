"""The manual's routes, with no worker. As a program, it serves them on a store and a port."""

import re
import sys
from contextlib import asynccontextmanager
from functools import partial

import uvicorn

from ebbstore import AsyncStore
from tests.support import ROOT

EXAMPLE = re.search(
    r"```python\n(.*?)```", (ROOT / "docs/how-to/serve-usechat.md").read_text(), re.DOTALL
)[1]


def routes(store, **options):
    """The options go to each response and to the history."""

    @asynccontextmanager
    async def lifespan(app):
        async with store:
            yield

    names = {"store": store, "lifespan": lifespan}
    imports = EXAMPLE[: EXAMPLE.index("store = ")]
    exec(imports + EXAMPLE[EXAMPLE.index("app = ") :], names)
    for name in "chat_response", "resume_response", "chat_messages":
        names[name] = partial(names[name], **options)
    return names["app"]


if __name__ == "__main__":
    uvicorn.run(routes(AsyncStore(sys.argv[1], scheduler=False)), port=int(sys.argv[2]))
