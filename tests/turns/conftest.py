import subprocess
import sys
from contextlib import asynccontextmanager, closing
from functools import partial

import pytest

from ebbstore import AsyncStore, Store
from ebbstore.importers import import_file
from tests.integrations.conftest import astore  # noqa: F401
from tests.turns.frameworks import FRAMEWORKS
from tests.turns.provider import Provider


@pytest.fixture
def provider():
    with closing(Provider()) as provider:
        yield provider


@pytest.fixture(params=FRAMEWORKS, ids=lambda each: each.__name__)
def handler_with(request, provider):
    return partial(request.param, provider.url)


@pytest.fixture
def imported(url, tmp_path):
    @asynccontextmanager
    async def imported():
        export = [sys.executable, "-m", "ebbstore", "export", url, "chat", "-o", "chat.jsonl"]
        subprocess.run(export, cwd=tmp_path, check=True, capture_output=True)
        with Store(tmp_path / "new.db") as new:
            first = import_file(new, tmp_path / "chat.jsonl")
            again = import_file(new, tmp_path / "chat.jsonl")
            assert again.already == first.messages + first.outputs
        async with AsyncStore(tmp_path / "new.db") as new:
            yield new
            assert (await new.audit.verify()).ok

    return imported
