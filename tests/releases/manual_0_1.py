"""The examples of 0.1.0's manual, each as Python that runs after those before it on its page."""

import re
import subprocess
import textwrap
from typing import NamedTuple

from tests.formats.conftest import COMMIT
from tests.support import ROOT


class Example(NamedTuple):
    page: str
    language: str
    text: str


def _git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


def _examples():
    for path in _git("ls-tree", "--name-only", COMMIT, "README.md", "docs/").split():
        if path.endswith(".md"):
            fenced = re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", _git("show", f"{COMMIT}:{path}"))
            for language, text in fenced:
                if language not in ("text", "mermaid", "js"):
                    yield Example(path.removeprefix("docs/"), language, text)


EXAMPLES = list(_examples())


def find(page, words):
    (example,) = [each for each in EXAMPLES if each.page == page and words in each.text]
    return example


PRELUDE = """
import os, sqlite3, subprocess, sys
from contextlib import closing

def shell(commands):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    subprocess.run(["sh", "-ec", commands], check=True, env={**os.environ, "PATH": path})

def query(statement):
    with closing(sqlite3.connect("busy.db")) as connection:
        assert connection.execute(statement).fetchall()
"""

# Fragments take names and files for granted. Each runs in place of EXAMPLE in its setting.
SETTINGS = {
    find("README.md", "FastAPI"): """
        EXAMPLE
        from fastapi.testclient import TestClient
        with TestClient(app) as client:
            id = client.post("/chats/a", json={"text": "low tide", "key": "1"}).json()["id"]
            assert "tide" in client.get(f"/answers/{id}").text
            assert client.post("/chats/a", json={"text": "other", "key": "1"}).status_code == 409
    """,
    find("cli.md", "customer-17"): """
        from ebbstore import Store
        with Store("agent.db") as store:
            for name in ("customer-17", "customer-18"):
                store.messages.append(name, "user", "Hello")
        import pty
        keyboard, terminal = pty.openpty()
        os.dup2(terminal, 0)
        os.write(keyboard, b"y\\n")
        EXAMPLE
        with Store("agent.db") as store:
            assert store.conversations.list() == []
    """,
    find("importing.md", "$ ebbstore"): """
        from ebbstore import Store
        os.mkdir("logs")
        with open("logs/a.jsonl", "w") as file:
            file.write('{"role": "user", "content": "Hello"}\\n')
        EXAMPLE
        with Store("agents.db") as store:
            assert store.conversations.get("a").entries == 1
    """,
    find("importing.md", "sessions.db"): """
        import asyncio
        from agents import SQLiteSession
        with closing(SQLiteSession("user-1", "sessions.db")) as session:
            asyncio.run(session.add_items([{"role": "user", "content": "Hello"}]))
        with Store("agents.db") as store:
            EXAMPLE
            assert store.conversations.get("sessions/user-1") and store.conversations.get("user-1")
    """,
    find("openai-agents.md", "def handle"): """
        from agents import RunState, set_tracing_disabled
        from ebbstore import Worker
        set_tracing_disabled(True)
        agent, store = agent.clone(model=ScriptedModel(steps)), AsyncStore("agents.db")
        EXAMPLE
        async def main():
            async with store, Worker(store, handle):
                sent = await store.submissions.admit("chat-2", "Any errors?")
                assert (await store.submissions.wait(sent.id)).state == "completed"
                assert "All quiet." in str((await EbbSession(store, "chat-2").get_items())[-1])
        asyncio.run(main())
    """,
    find("openai-agents.md", "resume_from"): """
        from dataclasses import replace
        tools = [replace(read_log, needs_approval=True)]
        agent = agent.clone(model=ScriptedModel(steps), tools=tools)
        async def main():
            async with store:
                session = EbbSession(store, "chat-3")
                saved = (await Runner.run(agent, "Errors?", session=session)).to_state().to_json()
                EXAMPLE
                assert "All quiet." in str((await session.get_items())[-1])
        asyncio.run(main())
    """,
    find("queue.md", "SIGTERM"): """
        import signal
        def answer(attempt):
            os.kill(os.getpid(), signal.SIGTERM)
        sent = store.submissions.admit("deploy", "Stop after this")
        EXAMPLE
        assert store.submissions.get(sent.id).state == "completed"
    """,
    find("read-models.md", "tool_usage.py"): """
        os.symlink(os.path.join(sys.argv[1], "examples"), "examples")
        store.outputs.record("used", "three files", tool="ls")
        EXAMPLE
        with closing(sqlite3.connect("usage.db")) as usage:
            assert usage.execute("SELECT tool, calls FROM tool_usage").fetchall() == [("ls", 1)]
    """,
    find("values.md", "json.dumps"): """
        import json
        value = {"é": [1, "\\udc80"]}
        expected = (
            EXAMPLE
        )
        with store.values.open(store.messages.append("json", "user", value).ref) as file:
            assert file.read() == expected
    """,
    find("views.md", "SELECT token, entries"): """
        from ebbstore import Store
        with Store("busy.db") as store:
            store.submissions.admit("chat", "running")
            store.submissions.claim("worker").stream().append("so f")
            for name in ("chat", "held"):
                store.outputs.record(name, bytes(50_000), tool="read")
            store.conversations.pin("held")
        EXAMPLE
    """,
}


def program(example):
    code = example.text
    if example.language == "sql":
        code = f"query({code!r})"
    elif example.language in ("sh", "console"):
        lines = [line.removeprefix("$ ") for line in code.splitlines()]
        script = "\n".join(line for line in lines if "--follow" not in line)  # which never ends
        code = f"shell({script!r})"
    setting = textwrap.dedent(SETTINGS.get(example, "EXAMPLE"))
    return re.sub(r"(?m)^( *)EXAMPLE$", lambda found: textwrap.indent(code, found[1]), setting)
