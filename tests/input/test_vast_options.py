"""Every option of the command has a limit, and one past it ends in an error, under a cap."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout, suppress
from datetime import timedelta

import typer

from ebbstore import Store, Suspended
from ebbstore.cli import app, main
from tests.input.arguments import nested
from tests.input.cap import under_a_cap

NAME = "🙂" * 256
LONG = "x" * 100_000  # about the most that a system passes as one argument
FLAGS = {"compact", "follow", "json", "parse", "previews", "recent", "remove", "skip_damaged"}
FLAGS |= {"tracebacks", "yes", "chats"}
# These are the same in every command that has them, so one stands for all.
SHARED = {"url", "values"}
# tests/cli has the options that 0.1.0 had.
EARLIER = {
    "demo": "path",
    "import": "files conversation",
    "ls": "idle",
    "show": "conversation after last",
    "cat": "id",
    "log": "conversation after until",
    "verify": "seal",
    "report": "output conversation before seal",
    "erase": "names idle",
    "backup": "target",
}
PAST_NAME = [NAME + "x", LONG]
PAST_ID = ["f" * 33, LONG]
PAST_PATH = ["p" * 256, LONG]
# A command with `_` for the value, what is at the limit, and what is past it.
LIMITS = {
    "stats url": ("stats _", "store.db", PAST_PATH),
    "stats values": ("stats store.db --values _", None, [f"file:///{LONG}"]),
    "ls owner": ("ls store.db --owner _", NAME, PAST_NAME),
    "grep text": ("grep store.db _", "🙂" * 1024, ["🙂" * 1025, LONG]),
    "grep conversation": ("grep store.db 🙂 _", NAME, PAST_NAME),
    "grep owner": ("grep store.db 🙂 --owner _", NAME, PAST_NAME),
    "grep limit": ("grep store.db 🙂 --limit _", str(10**30), ["0"]),
    "export conversation": ("export store.db _", NAME, PAST_NAME),
    "export owner": ("export store.db --owner _", NAME, PAST_NAME),
    "export output": (f"export store.db {NAME} -o _", "p" * 200, PAST_PATH),
    "ui port": ("ui store.db --port _", None, ["65536", str(10**30)]),
    "submissions state": ("submissions store.db --state _", "waiting", [LONG]),
    "submissions conversation": ("submissions store.db --conversation _", NAME, PAST_NAME),
    "submissions queue": ("submissions store.db --queue _", NAME, PAST_NAME),
    "signal id": ("signal store.db _ a b", "ID", PAST_ID),
    "signal name": ("signal store.db ID _ b", NAME, PAST_NAME),
    "signal value": (
        "signal store.db ID deep _ --parse",
        json.dumps(nested(200)),
        [json.dumps(nested(201)), "[" * 100_000, "9" * 5000],
    ),
    "worker target": ("worker _", None, [LONG, f"{LONG}:worker"]),
    "usage conversation": ("usage store.db _", NAME, PAST_NAME),
    "usage owner": ("usage store.db --owner _", NAME, PAST_NAME),
    "usage last": ("usage store.db --last _", "365000d", ["999999d", "9" * 5000 + "d"]),
    "redact conversation": ("redact store.db _ ID --yes", None, PAST_NAME),
    "redact ids": (f"redact store.db {NAME} _ --yes", None, PAST_ID),
    "abort id": ("abort store.db _", "ID", PAST_ID),
    "retry id": ("retry store.db _", "ID", PAST_ID),
    "retain duration": ("retain store.db _ --yes", "365000d", ["999999d", "9" * 5000 + "d"]),
    "retain names": ("retain store.db 1d _ --yes", NAME, PAST_NAME),
    "retain owner": ("retain store.db 1d --owner _ --yes", NAME, PAST_NAME),
    "copy source": ("copy _ a.db", "store.db", PAST_PATH),
    "copy target": ("copy store.db _", "q" * 200, PAST_PATH),
    "copy to_values": ("copy store.db b.db --to-values _", None, [f"file:///{LONG}"]),
    "erase owner": ("erase store.db --owner _ --yes", NAME, PAST_NAME),
}


def test_every_option_has_an_entry():
    found = {
        f"{name} {option.name}"
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        if option.name not in (*FLAGS, *SHARED, *EARLIER.get(name, "").split())
    }
    assert found == set(LIMITS) - {f"stats {name}" for name in SHARED}


def every_option(folder):
    os.chdir(folder)
    with Store("store.db", scheduler=False) as store:
        store.conversations.update(NAME, owner=NAME)
        id = store.submissions.admit(NAME, "🙂" * 1024, queue=NAME).id
        with suppress(Suspended):
            store.submissions.claim("worker", queues=[NAME]).sleep(NAME, timedelta.max)

    def run(command, value):
        words = [value if word == "_" else word for word in command.split()]
        output = io.TextIOWrapper(io.BytesIO(), "utf-8")
        with redirect_stdout(output), redirect_stderr(errors := io.StringIO()):
            status = main([id if word == "ID" else word for word in words])
        return status, errors.getvalue()

    for option, (command, edge, past) in LIMITS.items():
        for value in past:
            status, errors = run(command, value)
            if not status or not errors.startswith("error: "):
                yield f"{option} of {len(value)} characters gave {status}: {errors:.200}"
        if edge and (result := run(command, edge))[0]:
            yield f"{option} at its limit gave {result!r:.200}"


def test_every_option_is_bounded(tmp_path):
    under_a_cap(every_option, tmp_path)
