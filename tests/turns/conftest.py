from contextlib import closing
from functools import partial

import pytest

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
