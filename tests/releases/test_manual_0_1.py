"""A program that follows 0.1.0's manual still works, unless the changelog says what to change."""

import re
import subprocess
import sys

import pytest

from tests.releases.manual_0_1 import EXAMPLES, PRELUDE, find, program
from tests.support import ROOT

# Each with the words by which the changelog's step for it is found.
UPGRADE_STEPS = {
    find("asyncio.md", "store.batch()"): "`store.batch()`",
    find("format.md", "FROM events"): "format 2",
    find("object-storage.md", "folder.rglob"): "marker",
    find("views.md", "JOIN events"): "`events`",
}
NOT_PROGRAMS = {
    find("README.md", "make test"),
    find("api.md", "Store(url, *,"),
    find("postgresql.md", "db.internal"),
    find("views.md", "sqlite3 -readonly"),
    find("web.md", "make chat"),
}
KEPT = [each for each in EXAMPLES if each not in UPGRADE_STEPS and each not in NOT_PROGRAMS]
excluded = pytest.mark.parametrize("example", UPGRADE_STEPS, ids=lambda example: example.page)


def finished(examples, python, folder, old_tree):
    """How many of them run to their end, and what was said."""
    folder.mkdir()
    parts = [f"{program(example)}\nprint('\\nfinished an example')" for example in examples]
    (folder / "page.py").write_text("\n".join([PRELUDE, *parts]))
    command = [*python, "page.py", old_tree]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    count = done.stdout.splitlines().count("finished an example")
    assert (done.returncode == 0) == (count == len(examples)), done.stderr
    return count, done.stderr


@pytest.mark.parametrize("page", sorted({example.page for example in KEPT}))
def test_the_examples_of_a_page_still_run(page, tmp_path, old_tree):
    examples = [example for example in KEPT if example.page == page]
    count, errors = finished(examples, [sys.executable], tmp_path / "new", old_tree)
    assert count == len(examples), errors


@excluded
def test_an_example_that_is_left_out_ran_then_and_fails_now(
    example, old_python, old_tree, tmp_path
):
    earlier = EXAMPLES[: EXAMPLES.index(example)]
    examples = [*(each for each in earlier if each.page == example.page and each in KEPT), example]
    count, errors = finished(examples, old_python, tmp_path / "old", old_tree)
    assert count == len(examples), errors
    count, errors = finished(examples, [sys.executable], tmp_path / "new", old_tree)
    assert count == len(examples) - 1, errors or "It still runs, so it needs no exception."


@excluded
def test_an_example_that_is_left_out_has_its_upgrade_step(example):
    changelog = (ROOT / "CHANGELOG.md").read_text()
    sections = re.findall(r"(?msi)^(#+) [^\n]*upgrad[^\n]*\n(.*?)(?=^(?!\1#)#+ |\Z)", changelog)
    assert UPGRADE_STEPS[example] in " ".join(" ".join(text for _, text in sections).split())
