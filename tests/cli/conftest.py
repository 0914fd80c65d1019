"""The commands take the real time, so the tests' clock starts eight days ago."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from ebbstore.cli import main
from tests.support import Clock


@dataclass
class Result:
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def records(self):
        assert self.status == 0, self.err
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]

    @property
    def error(self):
        """The one line that a failed command prints."""
        assert self.status != 0
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def clock():
    return Clock(datetime.now(UTC) - timedelta(days=8))


@pytest.fixture
def cli(capsysbinary):
    """Runs a command in this process, as if into a pipe."""

    def cli(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsysbinary.readouterr()
        return Result(status, out, err.decode())

    return cli
