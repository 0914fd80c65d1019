"""`ebbstore worker`, as a process of its own."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ebbstore import Store
from tests.servers import eventually

# The handlers end when the test gives them a line.
APP = """
import asyncio, os, sys
from ebbstore import AsyncStore, Store, Worker

def handle(attempt):
    attempt.append("assistant", sys.stdin.readline().strip())

async def handle_async(attempt):
    await attempt.append("assistant", (await asyncio.to_thread(sys.stdin.readline)).strip())

blocking = Worker(Store(os.environ["URL"]), handle)

def awaiting():
    return Worker(AsyncStore(os.environ["URL"]), handle_async)
"""
KINDS = pytest.mark.parametrize("name", ["blocking", "awaiting"])


@pytest.fixture
def store(url):
    with Store(url) as store:
        yield store


@pytest.fixture
def worker(url, tmp_path, monkeypatch):
    monkeypatch.setenv("URL", url)

    @contextmanager
    def worker(target, code=APP):
        (tmp_path / "app.py").write_text(code)
        command = [sys.executable, "-P", "-m", "ebbstore", "worker", target]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return worker


def read_until(process, words):
    assert any(words in line for line in process.stderr), f"it never logged {words!r}"


@KINDS
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_lets_the_running_handler_end_and_claims_no_more(store, worker, name, stop):
    with worker(f"app:{name}") as process:
        read_until(process, "Working on 'default'")
        first, second = [store.submissions.admit(chat, "go") for chat in "ab"]
        read_until(process, f"Submission {first.id}: attempt 1 begins")
        process.send_signal(stop)
        read_until(process, "Stopping")
        _, log = process.communicate("Done.\n")
    assert process.returncode == 0
    assert [line.partition(" INFO ")[2] for line in log.splitlines()] == [
        f"Submission {first.id}: completed",
        "Stopped",
    ]
    assert store.submissions.answer(first.id) == "Done."
    assert store.submissions.get(second.id).attempts == 0


@KINDS
def test_a_second_signal_ends_it_at_once(store, worker, name):
    sent = store.submissions.admit("chat", "go")
    with worker(f"app:{name}") as process:
        read_until(process, "begins")
        process.terminate()
        read_until(process, "Stopping")
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert store.submissions.get(sent.id).state == "running"


@KINDS
def test_it_runs_a_schedule_that_came_due_and_ends_when_idle(open_store, worker, name):
    past = open_store()
    past.schedules.set("digest", "chat", "go", cron="0 0 * * *")
    with worker(f"app:{name}") as process:
        print("Done.", file=process.stdin, flush=True)
        read_until(process, "completed")
        process.terminate()
        assert process.wait() == 0
    assert past.submissions.answer(past.schedules.list()[0].last) == "Done."


@pytest.mark.sqlite_only
def test_a_handler_s_failure_is_logged_and_the_worker_goes_on(store, worker):
    sent = [store.submissions.admit(chat, "go") for chat in "ab"]
    with worker("app:blocking", APP.replace("sys.stdin.readline()", "{}['tide']")) as process:
        read_until(process, "KeyError: 'tide'")
        read_until(process, f"Submission {sent[1].id}: failed")
        assert process.poll() is None


@pytest.mark.sqlite_only
def test_it_keeps_the_logging_that_the_module_sets_up(store, worker, tmp_path):
    code = f"{APP}\nimport logging\nlogging.basicConfig(filename='own.log', format='> %(message)s')"
    log = tmp_path / "own.log"
    with worker("app:blocking", code) as process:
        eventually(lambda: log.exists() and "> Working on" in log.read_text(), 20)
        process.terminate()
        assert process.communicate() == ("", "")
    assert log.read_text().endswith("> Stopped\n")


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("target", "told"),
    [
        ("app", "module:name"),
        ("app.py:", "module:name"),
        ("./app:blocking", "module:name"),
        ("nowhere.app:blocking", "no module 'nowhere.app'"),
        ("app:missing", "is not a Worker"),
        ("app:blocking.store", "is not a Worker"),
        ("app:handle", "is not a Worker"),
        ("app:handle_async", "is not a Worker"),
        ("app:os.getcwd", "is not a Worker"),
    ],
)
def test_a_bad_target_gets_one_line(worker, target, told):
    with worker(target) as process:
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 2 and line.startswith("error: ") and told in line


@pytest.mark.sqlite_only
def test_a_module_that_cannot_be_imported_shows_its_own_error(worker):
    with worker("app:blocking", "import a_missing_library") as process:
        _, log = process.communicate()
    assert process.returncode == 1 and 'app.py", line 1' in log and "a_missing_library" in log


@KINDS
def test_it_ends_with_an_error_once_the_store_has_another_key(store, worker, name):
    with worker(f"app:{name}") as process:
        store.submissions.admit("first", "go")
        print("done", file=process.stdin, flush=True)
        eventually(lambda: store.submissions.list(state="completed"))
        store.rekey(bytes(32))
        sent = store.submissions.admit("second", "go")
        assert process.wait(60) == 1 and "Traceback" not in process.stderr.read()
    assert store.submissions.get(sent.id).attempts == 0
