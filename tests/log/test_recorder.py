"""Our recorder under the library's own contract."""

import pytest
from eventsourcing.tests import persistence

from tests.harness import inside
from tests.harness.internals import new_id


class RecorderContract(persistence.ApplicationRecorderTestCase):
    __test__ = False

    @pytest.fixture(autouse=True)
    def _open(self, store):
        self.store = store

    def create_recorder(self):
        return inside.application(self.store).recorder

    def new_originator_id(self):
        return new_id()

    def test_insert_subscribe(self):
        self.optional_test_insert_subscribe()


# A unittest case cannot be parametrized, so each database gets a class.
class TestOnSqlite(RecorderContract):
    __test__ = True

    @pytest.fixture
    def database(self):
        return "sqlite"


class TestOnPostgres(RecorderContract):
    __test__ = True

    @pytest.fixture
    def database(self):
        return "postgres"
