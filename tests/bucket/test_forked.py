"""S3 beside fork(). Each case needs a new process, since the client's threads never end."""

import pytest

from tests.support import output_of

pytestmark = [pytest.mark.sqlite_only, pytest.mark.parametrize("kind", ["s3"])]

PRELUDE = """
    import asyncio, faulthandler, gc, os, signal, sys
    from ebbstore import AsyncStore, Attachment, StorageError, Store
    from tests.harness import inside

    faulthandler.dump_traceback_later(90, exit=True)
    url, values = sys.argv[1:3]

    def admit(store, data):
        return store.submissions.admit(data, "look", attachments=[Attachment(data.encode())])

    def in_a_child(work):
        if not (pid := os.fork()):
            signal.alarm(30)
            work()
            sys.stdout.flush()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.mark.parametrize("parent", ["open", "closed"])
def test_a_child_is_told_why_it_has_no_bucket_and_harms_nobody(url, bucket, parent):
    program = """
    store = Store(url, values=values, scheduler=False)
    ref = admit(store, "before").attachments[0]
    if sys.argv[3] == "closed":
        store.close()

    def child():
        with Store(url, values=values) as own:
            try:
                own.values.read(ref)
            except StorageError as error:
                print(error)
            print(admit(own, "child").state)

    in_a_child(child)
    if sys.argv[3] == "closed":
        store = Store(url, values=values, scheduler=False)
    print(store.submissions.reconcile().readied, store.values.read(ref), store.audit.verify().ok)
    """
    error, *rest = output_of(PRELUDE + program, url, bucket.url, parent).splitlines()
    assert "fork()" in error
    assert rest == ["unready", "1 b'before' True"]


def test_a_child_never_frees_the_client_that_it_inherited(url, bucket):
    """That hangs it, though only once in hundreds of forks."""
    program = """
    import weakref

    def child():
        global store
        bucket = weakref.ref(inside.bucket(store))
        client = weakref.ref(inside.bucket_client(bucket()))
        del store
        gc.collect()
        assert bucket() is None and client() is not None

    for n in range(2):
        with Store(url, values=values, scheduler=False) as store:
            assert admit(store, str(n)).state == "queued"
        in_a_child(child)
        print(inside.bucket(store).get("absent", 0, 1))
    """
    assert output_of(PRELUDE + program, url, bucket.url).split() == ["None"] * 2


def test_a_modules_async_store_works_in_each_child_that_opens_it(url, bucket):
    program = """
    store = AsyncStore(url, values=values)

    async def serve():
        async with store:
            submission = await admit(store, str(os.getpid()))
            data = await store.values.read(submission.attachments[0])
            print(submission.state, int(data) == os.getpid())

    for _ in range(2):
        in_a_child(lambda: asyncio.run(serve()))
    asyncio.run(serve())
    """
    assert output_of(PRELUDE + program, url, bucket.url).splitlines() == ["queued True"] * 3
