import pytest

from tests.audit.history import RETENTION


@pytest.fixture
def store(open_store):
    return open_store(retention=RETENTION)
