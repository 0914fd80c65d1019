"""A rename must not quietly take a test off PostgreSQL."""

import re

import pytest

from tests import matrix
from tests.support import ROOT


@pytest.mark.parametrize("folder", matrix.SMOKE)
def test_every_smoke_test_exists(folder):
    code = "".join(path.read_text() for path in (ROOT / "tests" / folder).glob("test_*.py"))
    assert matrix.SMOKE[folder] - set(re.findall(r"def (test_\w+)", code)) == set()


def test_every_pooled_path_exists():
    assert [path for path in matrix.POOLED if not (ROOT / "tests" / path).exists()] == []
