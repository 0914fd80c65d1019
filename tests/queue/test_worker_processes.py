import contextlib
import signal
import subprocess
from collections import defaultdict

from tests.queue.steps import PATIENCE, admit
from tests.support import is_postgres, python

# Each life starts a minute after the one before, so that the lease it left has run out.
SUICIDAL = """
    import os, signal, sys
    from datetime import timedelta
    from ebbstore import Store, Worker
    from tests.support import START

    def handler(attempt):
        message = store.values.read(attempt.submission.message)
        print(message, attempt.number, flush=True)
        if message == "poison":
            os.kill(os.getpid(), signal.SIGKILL)
        worker.stop()

    with Store(sys.argv[1], clock=lambda: START + timedelta(minutes=int(sys.argv[2]))) as store:
        worker = Worker(store, handler)
        worker.run()
"""

STEADY = """
    import os, sys
    from ebbstore import Store, Worker
    from tests.support import Clock

    runs = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def handler(attempt):
        submission = attempt.submission
        os.write(runs, f"{os.getpid()} {submission.conversation} {submission.id}\\n".encode())

    with Store(sys.argv[1], clock=Clock()) as store, Worker(store, handler, concurrency=2):
        print("ready", flush=True)
        sys.stdin.read()
"""


def test_a_handler_that_kills_its_process_fails_after_max_attempts_and_the_next_runs(store, url):
    poison = store.submissions.admit("chat", "poison", max_attempts=3)
    following = store.submissions.admit("chat", "harmless")
    lives = []
    for minute in range(4):
        with python(SUICIDAL, url, minute) as process:
            lives.append((process.communicate(timeout=PATIENCE)[0], process.returncode))
    deaths = [(f"poison {number}\n", -signal.SIGKILL) for number in (1, 2, 3)]
    assert lives == [*deaths, ("harmless 1\n", 0)]
    failed = store.submissions.get(poison.id)
    assert (failed.state, failed.attempts) == ("failed", 3)
    assert store.submissions.get(following.id).state == "completed"


def test_four_processes_complete_every_submission_once_and_in_order(store, url, tmp_path):
    names = [f"chat-{n % 20}" for n in range(400 if is_postgres(url) else 2000)]
    journal = tmp_path / "runs"
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT}
        workers = [stack.enter_context(python(STEADY, url, journal, **pipes)) for _ in range(4)]
        assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 4
        made = admit(store, *names)
        results = [store.submissions.wait(id, PATIENCE) for id in reversed(made)]
        assert [worker.communicate(timeout=PATIENCE)[0] for worker in workers] == [""] * 4
    assert {(result.state, result.attempts) for result in results} == {("completed", 1)}
    admitted, ran, processes = defaultdict(list), defaultdict(list), set()
    for name, id in zip(names, made, strict=True):
        admitted[name].append(id)
    for process, name, id in map(str.split, journal.read_text().splitlines()):
        processes.add(process)
        ran[name].append(id)
    assert ran == admitted
    assert len(processes) > 1
