"""Runs a benchmark again in a child process, whose syncs are slower or are skipped."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from benchmarks.history import connect
from tests.conftest import require
from tests.support import ROOT

EXTRA = 0.001  # seconds
SLOW, SKIPPED = "slow", "skipped"
MODE = os.environ.get("EBBSTORE_BENCH_SYNCS")  # set only in the child
_FLAGS = {SLOW: [f"-DEXTRA_NS={round(EXTRA * 1e9)}"], SKIPPED: []}


def times_in_child(test, mode, folder, small):
    require(sys.platform == "linux" and shutil.which("cc"), "A C compiler on Linux")
    shim, source = folder / "syncs.so", Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", *_FLAGS[mode], "-o", shim, source], check=True)
    command = [sys.executable, "-m", "pytest", test, "--quiet", "-p", "no:cacheprovider"]
    command += [f"--basetemp={folder / 'child'}", f"--benchmark-{'disable' if small else 'quiet'}"]
    settings = {
        "LD_PRELOAD": str(shim),
        "EBBSTORE_BENCH_SYNCS": mode,
        "EBBSTORE_BENCH_TIMES": str(folder / "times.json"),
    }
    child = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stdout + child.stderr
    return json.loads((folder / "times.json").read_text())


def hand_back(times, folder):
    """In the child. The times count only if the shim was at work."""
    if MODE == SKIPPED:
        assert ctypes.CDLL(None).fdatasync(-1) == 0
    else:
        with closing(connect(folder / "probe.db")) as probe:
            for version in range(1, 11):
                began = time.perf_counter()
                probe.execute(f"PRAGMA user_version = {version}")
                assert time.perf_counter() - began >= EXTRA
    Path(os.environ["EBBSTORE_BENCH_TIMES"]).write_text(json.dumps(times))
