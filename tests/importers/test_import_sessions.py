"""Databases that the SDK's own SQLiteSession wrote."""

import shutil
from contextlib import closing
from datetime import UTC, datetime

import pytest
from agents import SQLiteSession
from agents.extensions.memory import AdvancedSQLiteSession

from ebbstore import AsyncStore, Conflict, InvalidInput
from ebbstore.importers import ImportReport, import_file
from ebbstore.integrations.openai_agents import EbbSession
from tests.importers.samples import entries
from tests.integrations.items import AWKWARD_ITEMS, BIG, LARGE_RESULTS, call, result, user
from tests.support import output_of, sql

pytestmark = pytest.mark.anyio
TURN = [user("hi"), call("a", "grep"), result("a", BIG)]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "odd ?#% folder").mkdir()
    return tmp_path / "odd ?#% folder" / "agents.db"


@pytest.fixture
def history(url, clock):
    async def history(conversation):
        async with AsyncStore(url, clock=clock, read_only=True) as store:
            return await EbbSession(store, conversation).get_items()

    return history


async def add(path, id, items, **options):
    with closing(SQLiteSession(id, path, **options)) as session:
        await session.add_items(items)


def files(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


async def test_each_session_gives_ebb_session_the_same_items(store, path, history):
    awkward = [*AWKWARD_ITEMS, *LARGE_RESULTS.values()]
    await add(path, "ann", TURN[:2])
    await add(path, "bob", awkward)
    await add(path, "ann", TURN[2:])
    sql(path, "UPDATE agent_messages SET created_at = '2025-03-01 10:00:00'")
    before = files(path.parent)
    assert import_file(store, path).conversations == ("agents/ann", "agents/bob")
    assert files(path.parent) == before
    assert (await history("agents/ann"), await history("agents/bob")) == (TURN, awkward)
    output = entries(store, "agents/ann")[2]
    assert (output.kind, output.tool, output.value) == ("output", "grep", BIG)
    assert output.at == datetime(2025, 3, 1, 10, tzinfo=UTC)
    assert import_file(store, path).already == len(TURN + awkward)


@pytest.mark.sqlite_only
async def test_sessions_can_keep_their_ids_and_the_table_can_have_any_name(store, path, history):
    await add(path, "ann", TURN, messages_table="history")
    assert import_file(store, path, conversation="{session}").conversations == ("ann",)
    assert await history("ann") == TURN


@pytest.mark.sqlite_only
async def test_a_database_in_use_is_read_with_its_wal_and_keeps_its_locks(store, path, history):
    with closing(SQLiteSession("ann", path)) as live:
        await live.add_items(TURN)
        assert import_file(store, path).outputs == 1
        # Were the locks gone, this would take itself for the last user and remove the WAL.
        visit = "import sqlite3, sys; d = sqlite3.connect(sys.argv[1]); d.execute('PRAGMA "
        output_of(visit + "user_version'); d.close()", path)
        assert path.with_name("agents.db-wal").exists()
        await live.add_items([user("more")])
        assert import_file(store, path) == ImportReport(("agents/ann",), 1, 0, 3, {})
    assert await history("agents/ann") == [*TURN, user("more")]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("sides", [["-wal"], ["-wal", "-shm"]])
async def test_what_a_killed_app_left_is_read_and_not_changed(store, path, tmp_path, sides):
    (left := tmp_path / "left").mkdir()
    with closing(SQLiteSession("ann", path)) as live:
        await live.add_items(TURN)
        for suffix in ("", *sides):
            shutil.copy(f"{path}{suffix}", left)
    before = files(left)
    assert import_file(store, left / path.name) == ImportReport(("agents/ann",), 2, 1, 0, {})
    assert files(left) == before


@pytest.mark.sqlite_only
async def test_a_session_that_was_rewritten_is_refused_whole(store, path):
    await add(path, "bob", TURN)
    import_file(store, path)
    with closing(SQLiteSession("bob", path)) as session:
        await session.pop_item()
        await session.add_items([result("a", "another")])
    await add(path, "ann", TURN)
    with pytest.raises(Conflict, match=r"agents.db, row 4: .*'agents/bob'.*Nothing was imported"):
        import_file(store, path)
    assert entries(store, "agents/ann") == []


@pytest.mark.sqlite_only
async def test_an_erased_session_stays_out_and_the_others_go_in(store, path, history):
    await add(path, "ann", TURN)
    import_file(store, path)
    store.conversations.erase("agents/ann")
    await add(path, "bob", TURN[:1])
    skipped = {"session whose conversation was erased": 1}
    assert import_file(store, path) == ImportReport(("agents/bob",), 1, 0, 0, skipped)
    assert (await history("agents/ann"), await history("agents/bob")) == ([], TURN[:1])


@pytest.mark.sqlite_only
async def test_damaged_rows_are_skipped_as_the_sdk_skips_them(store, path, history):
    await add(path, "ann", TURN)
    for data in ("'{oops'", "'null'", "CAST(x'ff' AS TEXT)"):
        sql(path, f"INSERT INTO agent_messages (session_id, message_data) VALUES ('ann', {data})")
    assert import_file(store, path).skipped == {"row that holds no item": 3}
    assert await history("agents/ann") == TURN


@pytest.mark.sqlite_only
async def test_the_branches_of_an_advanced_session_are_not_mixed(store, path, history):
    with closing(AdvancedSQLiteSession(session_id="ann", db_path=path, create_tables=True)) as live:
        await live.add_items([*TURN, user("on main")])
        await live.create_branch_from_turn(2, "side")
        await live.add_items([user("on the side")])
    assert import_file(store, path).skipped == {"item of a branch other than main": 1}
    assert await history("agents/ann") == [*TURN, user("on main")]


@pytest.mark.sqlite_only
async def test_other_and_damaged_databases_are_named_as_such(store, url, path):
    with pytest.raises(InvalidInput, match="no table of SQLiteSession messages"):
        import_file(store, url)
    await add(path, "ann", TURN)
    whole = path.read_bytes()
    await add(path, "ann", TURN, messages_table="second")
    with pytest.raises(InvalidInput, match="several tables"):
        import_file(store, path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InvalidInput, match=r"SQLite cannot read.*Nothing was imported"):
        import_file(store, path)
