"""The working parts of one open store, attempt or worker, of either call style."""

from functools import partial

from tests.harness import internals


def _async(outer):
    return getattr(outer, "_inner", outer)


def engine(store):
    return _async(store)._engine


def database(store):
    """Every commit goes through its `write(work)`, and every read through its `read(work)`."""
    return engine(store).database


def bucket(store):
    return engine(store).bucket


def bucket_client(bucket):
    return bucket._store


def transactions(store):
    return engine(store).transactions


def application(store):
    return transactions(store).application


def caches(store):
    return database(store).keyring.caches


def read(store, work):
    """Runs `work(sql)` in a snapshot."""
    return transactions(store).read(work)


def write(store, command):
    """Runs `command(tx)` in a commit."""
    return transactions(store).write(command)


def after_each_commit(patch, store, action):
    """For a store with no scheduler, whose place this takes."""
    patch.setattr(transactions(store), "notice", lambda *_: action())


def flush_chunks(store):
    engine(store).buffer._flush()


def replace_scrub(store, scrub):
    engine(store).erasure.scrub_files = scrub


def watches_settled(store, count):
    """Whether this many followers wait, with no hint left to look at."""
    watcher = transactions(store).watcher
    return len(watcher._waiting) >= count and not watcher._hinted


def keep_lively(store, writer):
    """Makes the store's watcher treat this stream as one that has just had a chunk."""
    transactions(store).watcher._lively[writer._chunks.started.entry] = float("inf")


def execution(attempt):
    return _async(attempt)._execution


def around_suspend(attempt, around):
    """Calls `around(suspend, *arguments)` in place of the write that makes the attempt wait."""
    operations = execution(attempt).operations
    operations._suspend = partial(around, operations._suspend)


def runtime(worker):
    return worker._runtime


def forget_aggregates():
    """Makes every open store read its views again, as it would after another's commit."""
    for each in list(internals.open_engines):
        each.database.keyring.caches.known = None


def waiting_writes(store):
    """Those in the queue, and the one that a caller's own thread is committing."""
    writer = transactions(store).writer
    return len(writer._queue) + writer._committing.locked()


def forget_threads(store):
    """As when other threads drive them out of the cache."""
    database(store).keyring.caches.threads.clear()
