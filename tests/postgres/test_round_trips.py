"""Round trips grow with pages, and not with rows."""

from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest

from ebbstore import Attachment, Retention, Retry, Store, Worker
from ebbstore.cli import main
from ebbstore.importers import import_file
from tests.postgres.proxy import Proxy
from tests.support import drain, noise

pytestmark = pytest.mark.postgres_only
FEW, MANY = 5, 25
SLACK = 12  # for large pages. One for each row would be 20


def turns(store, count):
    """With values that are kept, due later and expired, a hidden entry and a stream."""
    for _ in range(count):
        store.submissions.admit("chat", "needle", attachments=[Attachment(noise(5000).encode())])
        attempt = store.submissions.claim("worker")
        with store.batch():
            attempt.record(noise(5000) + "needle", tool="kept")
            attempt.record(noise(5000), tool="due", keep=timedelta(days=1))
            store.conversations.retract("chat", attempt.append("user", "hidden").id)
        attempt.stream().append(noise(5000))
        attempt.complete()
    assert drain(store)[0] == count


@pytest.fixture(scope="module")
def filled(postgres):
    retention = Retention(outputs=None, expire_over=0, attachments=timedelta(0))
    urls = [postgres.new_url() for _ in range(2)]
    for url, count in zip(urls, (FEW, MANY), strict=True):
        with Store(url, scheduler=False, retention=retention) as store:
            turns(store, count)
    return urls


def trips(proxy, work, *args):
    proxy.trips.clear()
    work(*args)
    return proxy.count()


def require_flat(counts):
    few, many = counts
    assert 0 < many <= few + SLACK, (few, many)


@pytest.mark.parametrize(
    "command",
    ["show chat", "export chat", "grep needle", "verify", "report chat -o {new}", "backup {new}"],
)
def test_a_command_reads_in_pages(filled, tmp_path, command):
    def count(number, url):
        name, *rest = [word.format(new=tmp_path / str(number)) for word in command.split()]
        with closing(Proxy(url)) as proxy:
            assert main([name, proxy.url, *rest]) == 0
            return proxy.count()

    require_flat([count(*each) for each in enumerate(filled)])


def test_an_owners_export_takes_26_round_trips_for_each_chat(store, url, tmp_path):
    def count(owner, chats):
        for n in range(chats):
            store.conversations.update(name := f"{owner}{n}", owner=owner)
            store.submissions.admit(name, "go")
            (attempt := store.submissions.claim("worker")).stream().append("Done.")
            attempt.complete()
        with closing(Proxy(url)) as proxy:
            assert main(["export", proxy.url, "--owner", owner, "-o", str(tmp_path / owner)]) == 0
            return proxy.count()

    require_flat([count("few", FEW) + 26 * (MANY - FEW), count("many", MANY)])


def test_an_import_and_an_erasure_write_in_batches(filled, remote, proxy, tmp_path):
    imports, erasures = [], []
    for name, url in zip("ab", filled, strict=True):
        file = tmp_path / name
        assert main(["export", url, "chat", "-o", str(file)]) == 0
        imports.append(trips(proxy, partial(import_file, conversation=name), remote, file))
        erasures.append(trips(proxy, remote.conversations.erase, name))
    require_flat(imports)
    require_flat(erasures)


def test_a_tick_expires_values_and_chunks_together(store, proxy, clock):
    def expire(count):
        for n in range(count):
            store.submissions.admit(f"{count}:{n}", "go")
            attempt = store.submissions.claim("worker")
            attempt.record(noise(40_000), tool="t", keep=timedelta(days=1))
            attempt.stream().append("answer")
            attempt.complete()
        drain(store)
        clock.advance(days=2)
        with Store(proxy.url, clock=clock, scheduler=False) as remote:
            proxy.trips.clear()
            assert drain(remote) == (count, count)
            return proxy.count()

    require_flat([expire(count) for count in (FEW, MANY)])


def test_keyed_writes_in_a_batch_share_their_lookups(remote, proxy):
    def write(count):
        with remote.batch():
            for n in range(count):
                remote.outputs.record("chat", noise(5000), tool="t", key=f"{count}:{n}")

    remote.messages.append("chat", "user", "hi", key="first")
    require_flat([trips(proxy, write, count) for count in (FEW, MANY)])


def test_a_batch_checks_the_stored_copies_of_its_values_together(remote, proxy):
    def write(count):
        with remote.batch():
            for value in values[:count]:
                remote.outputs.record("chat", value, tool="t")

    values = [noise(5000) for _ in range(MANY)]
    write(MANY)
    require_flat([trips(proxy, write, count) for count in (FEW, MANY)])
    assert remote.stats().values == MANY


def test_a_batch_loads_its_conversations_together(store, remote, proxy):
    def write(store, count):
        with store.batch():
            for n in range(count):
                store.messages.append(f"{count}:{n}", "user", "hi")

    for count in (FEW, MANY):
        write(store, count)
    require_flat([trips(proxy, write, remote, count) for count in (FEW, MANY)])


@pytest.mark.parametrize(("size", "each"), [(100, 2), (5000, 4)])
def test_a_replayed_step_is_one_short_read(remote, proxy, size, each):
    """Each must ask, since the attempt may have lost its submission since the last."""
    remote.submissions.admit("chat", "go")
    attempt, results = remote.submissions.claim("worker"), [noise(size) for _ in range(MANY)]
    for n, result in enumerate(results):
        attempt.step(str(n), partial(str, result))
    attempt.requeue()
    attempt = remote.submissions.claim("worker")
    proxy.trips.clear()
    assert [attempt.step(str(n), pytest.fail) for n in range(MANY)] == results
    assert proxy.count() <= each * MANY + SLACK


def test_delayed_retries_and_live_streams_are_read_together(store, remote, proxy):
    def fail(attempt):
        if attempt.submission.id == ids[-1]:
            worker.stop()
        raise KeyError(attempt.submission.conversation)

    ids = [store.submissions.admit(f"chat {n}", "go").id for n in range(MANY)]
    (worker := Worker(store, fail, retry=Retry(first=timedelta(hours=1)))).run()
    writers = [store.streams.start("chat") for _ in range(MANY)]
    for count, writer in enumerate(writers):
        for _ in range(count):
            writer.append("chunk")
        writer.flush()
    live = [writer.id for writer in writers]
    for read in (
        lambda count: remote.submissions.list(limit=count),
        lambda count: remote.submissions.get_many(ids[:count]),
        lambda count: remote.streams.get_many(live[:count]),
    ):
        require_flat([trips(proxy, read, count) for count in (FEW, MANY)])
    assert [each.chunk_count for each in remote.streams.get_many(live).values()] == [*range(MANY)]
    for n, found in enumerate(remote.submissions.list()):
        assert f"'chat {n}'" in found.retry_error
        assert next(remote.conversations.follow(found.conversation)).record == found
