import pytest

from ebbstore import AsyncStore
from ebbstore.integrations.openai_agents import EbbSession


@pytest.fixture
async def astore(url, clock):
    async with AsyncStore(url, clock=clock, scheduler=False) as store:
        yield store


@pytest.fixture
def session(astore):
    return EbbSession(astore, "chat")
