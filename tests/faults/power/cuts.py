"""Cuts a recorded workload at chosen points, and checks the files that each cut leaves."""

import os
import shutil
from typing import NamedTuple

from tests.faults.power import beginnings, fates, promises
from tests.faults.power.disk import Op
from tests.faults.power.recording import Recording
from tests.faults.power.workloads import START, STOP

WORKLOADS = [
    "creation",
    "creation_in_an_empty_file",
    "creation_after_a_deletion",
    "commits",
    "checkpoints",
    "merging",
    "erasure",
    "redaction",
    "rekeying",
    "rotation",
    "bucket",
    "migration",
    "migration_with_a_bucket",
    "compaction",
    "backup",
    "backup_with_no_nameless_files",
    "kills",
]
_RUN = """
    import sys
    from tests.faults.power import caller, workloads
    root, name, sabotage = sys.argv[1:]
    exec(sabotage)
    getattr(workloads, name)(caller.Caller(root))
"""


class Cut(NamedTuple):
    point: int  # how many steps came before it
    fate: object


class Broken(AssertionError):
    pass


class Trial:
    def __init__(self, shim, folder, workload, sabotage=""):
        """`sabotage` is code that runs before the workload."""
        (root := folder.resolve() / "root").mkdir()
        if begin := getattr(beginnings, workload, None):
            begin(root)
        self._workload, self._root = workload, root
        self._recording = Recording(shim, root, _RUN, workload, sabotage)
        steps = self._steps = self._recording.steps
        self._marks = {n + 1: step for n, step in enumerate(steps) if not isinstance(step, Op)}
        self.points = [*_points(steps)]
        self.marks = [point for point in self.points if point in self._marks]
        self.syncs = [n for n in self.points if n < len(steps) and _kind(steps[n]) == "sync"]

    def after(self, call):
        return next(point for point in self.marks if self._marks[point]["call"] == call)

    def before(self, call):
        """Its last sync."""
        return max(point for point in self.syncs if point < self.after(call))

    def at_marks(self):
        return [Cut(point, fate) for point in self.marks for fate in fates.EXTREMES]

    def before_syncs(self, seed):
        """Where most is unsynced."""
        return [
            Cut(point, fate)
            for point in self.syncs
            for fate in (*fates.EXTREMES, fates.by_chance(f"{seed} sync {point}"))
        ]

    def everywhere(self, seed):
        return [Cut(point, fates.by_chance(f"{seed} {point}")) for point in self.points]

    def check(self, cuts):
        """Returns how many different states it checked."""
        disk, done, seen = self._recording.new_disk(), 0, set()
        for point, fate in sorted(cuts, key=lambda cut: cut.point):
            for step in self._steps[done:point]:
                if isinstance(step, Op):
                    disk.apply(step)
            done, files = point, disk.files(fate)
            before, after = self._marks_around(point)
            if (state := hash((id(before), id(after), *_essence(files)))) in seen:
                continue
            seen.add(state)
            self._build(files)
            read_first = point % 3 == 0 or any(path.endswith("-journal") for path in files)
            try:
                promises.check(self._root, files, before, after, read_first)
            except Exception as error:
                sizes = {path: len(f.data) for path, f in files.items() if f.data is not None}
                raise Broken(
                    f"{self._workload}, cut at {point} after {before['call']!r} with "
                    f"{fate.__name__}, which left {sizes}: {error!r}"
                ) from error
        return len(seen)

    def _marks_around(self, point):
        before = [mark for at, mark in self._marks.items() if at <= point]
        after = [mark for at, mark in self._marks.items() if at >= point] or before[-1:]
        return before[-1], after[0]

    def _build(self, files):
        shutil.rmtree(self._root)
        for name, (data, time) in files.items():
            path = self._root / name
            if data is None:
                path.mkdir()
                continue
            if kept := self._recording.databases.get(path):
                os.link(kept, path)
            path.write_bytes(data)
            os.utime(path, ns=(time, time))


def _kind(step):
    return step.kind if isinstance(step, Op) else step["call"]


def _points(steps):
    """After each system call and each mark. A change of time is mostly part of the call before."""
    is_cutting = False
    for point, (step, following) in enumerate(zip(steps, [*steps[1:], None], strict=True), 1):
        is_cutting = _kind(step) == START or (is_cutting and _kind(step) != STOP)
        if is_cutting and not (following and _kind(following) == "time" and isinstance(step, Op)):
            yield point


def _essence(files):
    """A store looks at times only while its file is empty."""
    has_empty = any(path.endswith(".db") and not file.data for path, file in files.items())
    return [(path, file.data, has_empty and file.time) for path, file in files.items()]
