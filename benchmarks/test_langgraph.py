"""EbbSaver beside SqliteSaver, on short threads and on one of 100 turns with large outputs."""

import sysconfig
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver

from benchmarks.figures import Row, faster, smaller
from ebbstore import Store
from ebbstore.integrations.langgraph import EbbSaver
from tests.integrations.graphs import agent, ask, thread

OUTPUT, TIMED, SNAPSHOT_EVERY = 26_000, 5, 100
PLAIN, DELTA = "SqliteSaver", "SqliteSaver, DeltaChannel"


def python_source(turns):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)
    assert len(text) >= turns * OUTPUT
    return [text[turn * OUTPUT : (turn + 1) * OUTPUT] for turn in range(turns)]


@pytest.mark.parametrize("length", [500, OUTPUT])
def test_short_threads(bench, tmp_path, length):
    """A round is a new thread's first five turns. No two threads have the same outputs."""
    turns, rounds = bench.size(5, 2), bench.size(15, 1)
    source, texts = python_source(turns * (rounds + 1)), []

    def side(graph, number):
        texts[:] = (text[:length] for text in source[number * turns :][:turns])
        return lambda: [ask(graph, id=f"chat {number}", durability="sync") for _ in texts][-1]

    def check(name, number, messages):
        saved = graphs[name].get_state(thread(f"chat {number}")).values["messages"]
        assert saved == messages
        assert [message.content for message in saved[2::4]] == texts

    with (
        Store(tmp_path / "ebb.db") as store,
        SqliteSaver.from_conn_string(str(tmp_path / "saver.db")) as theirs,
    ):
        savers = {"ours": EbbSaver(store), PLAIN: theirs}
        graphs = {name: agent(saver, texts.__getitem__) for name, saver in savers.items()}
        times = bench.race({name: partial(side, graphs[name]) for name in graphs}, rounds, check)
    slow = bench.again(times)
    work = f"LangGraph, turns 1 to 5, outputs of {length:,} characters"
    row = faster(work, PLAIN, times["ours"], times[PLAIN], 1, items=turns)
    bench.report(row.with_slow_syncs(slow["ours"], slow[PLAIN]))


def test_a_long_thread(bench):
    turns = bench.size(100, TIMED + 2)
    texts = python_source(turns)
    build, untimed = partial(agent, tool=texts.__getitem__), turns - TIMED - 1

    def check(name, number, messages):
        assert [message.content for message in messages[2::4]] == texts[: untimed + number + 1]

    def turn(graph):
        return partial(ask, graph, durability="sync")

    # Not tmp_path, which pytest keeps: SqliteSaver's file is too large for that.
    with TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.db") for name in ("ours", "cold", PLAIN, DELTA)}
        with ExitStack() as stack:
            ours, cold = (stack.enter_context(Store(paths[name])) for name in ("ours", "cold"))
            graphs = {"ours": build(EbbSaver(ours)), "cold": build(EbbSaver(cold))}
            for name, delta in (PLAIN, 0), (DELTA, SNAPSHOT_EVERY):
                saver = stack.enter_context(SqliteSaver.from_conn_string(str(paths[name])))
                graphs[name] = build(saver, delta=delta)
            for graph in graphs.values():
                for _ in range(untimed):
                    turn(graph)()
            sides = {name: lambda _, graph=graph: turn(graph) for name, graph in graphs.items()}
            sides["cold"] = lambda _: turn(build(EbbSaver(cold)))
            times = bench.race(sides, TIMED, check)
        sizes = {name: path.stat().st_size for name, path in paths.items()}

    work, size = "LangGraph, 100 turns, on disk", sizes["ours"] / 1e6
    bench.report(Row(work, "", f"{size:.2f} MB", target="<= 2.6 MB", met=size <= 2.6))
    for name, target in (PLAIN, 3), (DELTA, 1):
        bench.report(smaller(work, name, sizes["ours"], sizes[name]))
        bench.report(faster("LangGraph, turn 100", name, times["ours"], times[name], target))
    bench.report(faster("LangGraph, turn 100, new saver", PLAIN, times["cold"], times[PLAIN]))
