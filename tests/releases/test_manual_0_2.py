"""A program that follows 0.2.0's manual still works."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.formats.conftest import COMMIT_0_2
from tests.support import ROOT, output_of

# Prints each public name's fields, each call's parameters, and each command's options.
DESCRIBE = """
import dataclasses, importlib, inspect, json, sys
from typer.main import get_command
import ebbstore
from ebbstore.cli import app

def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, p.default is p.empty] for p in found]

calls, members = {}, {}
for name in sys.argv[1:]:
    module = importlib.import_module(name)
    members[name] = module.__all__
    for each in module.__all__:
        if dataclasses.is_dataclass(found := getattr(module, each)):
            members[f"{name}.{each}"] = [field.name for field in dataclasses.fields(found)]
        elif inspect.isfunction(found):
            calls[f"{name}.{each}"] = parameters(found)
with ebbstore.Store("agent.db") as store:
    store.submissions.admit("chat", "hello")
    attempt = store.submissions.claim("worker")
    owners = {"store": store, "attempt": attempt, "writer": attempt.stream()}
    owners |= {n: getattr(store, n) for n in "audit conversations messages outputs".split()}
    owners |= {n: getattr(store, n) for n in "streams submissions values".split()}
    for prefix, owner in owners.items():
        for name, method in inspect.getmembers(owner, inspect.ismethod):
            if not name.startswith("_"):
                calls[f"{prefix}.{name}"] = parameters(method)
calls |= {"Store": parameters(ebbstore.Store), "Worker": parameters(ebbstore.Worker)}
for name, command in get_command(app).commands.items():
    members[name] = [flag for each in command.params for flag in each.opts if flag[0] == "-"]
print(json.dumps([ebbstore.__file__, calls, members]))
"""
ADAPTERS = "ai_sdk", "langgraph", "openai_agents", "pydantic_ai"
MODULES = [
    *(f"ebbstore{name}" for name in ("", ".events", ".importers", ".toolkit", ".web")),
    *(f"ebbstore.integrations.{name}" for name in ADAPTERS),
]


def pages():
    command = ["git", "grep", "--files-with-matches", "^```python", COMMIT_0_2, "--", "docs"]
    found = subprocess.check_output(command, cwd=ROOT, text=True).split()
    return [each.partition(":")[2] for each in found]


@pytest.mark.parametrize("page", pages())
def test_the_examples_of_a_page_still_run(page, tree, tmp_path):
    examples = re.findall(r"(?ms)^```python\n(.*?)^```$", (tree / page).read_text())
    (tmp_path / "page.py").write_text("\n".join([*examples, "print('reached the end')"]))
    run = "import runpy; runpy.run_path('page.py', run_name='__main__')"
    assert output_of(run, cwd=tmp_path).endswith("reached the end\n")


def described(folder, source):
    folder.mkdir()
    command, env = [sys.executable, "-c", DESCRIBE, *MODULES], {"PYTHONPATH": str(source)}
    file, *rest = json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | env))
    assert file.startswith(str(source))
    return rest


def takes_the_same(old, new):
    """Arguments keep their names and places, and no further one is required."""
    placed = [each[0] for each in old if each[1] != "KEYWORD_ONLY"]
    return (
        [each[0] for each in new if each[1] != "KEYWORD_ONLY"][: len(placed)] == placed
        and {each[0] for each in old} <= {each[0] for each in new}
        and {each[0] for each in new if each[2]} <= {each[0] for each in old if each[2]}
    )


def test_every_name_call_and_option_is_still_there(tree, tmp_path):
    old_calls, old_members = described(tmp_path / "old", tree)
    calls, members = described(tmp_path / "new", ROOT)
    assert len(old_calls) > 80 and len(old_members) > 50
    gone = {name: set(old) - set(members.get(name, ())) for name, old in old_members.items()}
    assert {name: each for name, each in gone.items() if each} == {}
    assert [
        name
        for name, old in old_calls.items()
        if name not in calls or not takes_the_same(old, calls[name])
    ] == []
