"""Both releases' files, and 0.1.0 as a user has it: installed, with its own dependencies."""

import subprocess
import sys

import pytest

from tests.formats.conftest import COMMIT_0_2, serving, unpack, values  # noqa: F401


@pytest.fixture(scope="session")
def old_tree(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("tree"))


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("0.2.0"), COMMIT_0_2)


@pytest.fixture(scope="session")
def old_python(tmp_path_factory):
    venv, source = tmp_path_factory.mktemp("venv"), unpack(tmp_path_factory.mktemp("source"))
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    python = [venv / "bin/python", "-I"]  # isolated, so that no variable leads it to the new code
    subprocess.run([*python, "-m", "pip", "install", "--quiet", f"{source}[postgres]"], check=True)
    return python


@pytest.fixture(scope="session")
def old_process(old_python, old_tree):
    with serving(old_python, old_python[0].parent.parent, old_tree) as process:
        yield process
