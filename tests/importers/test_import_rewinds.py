"""Which branches of a Claude Code log are rewinds, and what a later import does about them."""

from datetime import datetime

import pytest

from ebbstore.importers import import_file
from tests.importers.samples import TREE, entries, node, save, tool_result, values

sqlite_only = pytest.mark.sqlite_only
COMMAND = "<command-name>/model</command-name>\n  <command-args></command-args>"
SHELL = "<bash-input>ls</bash-input>"
WORK = [
    node(1, None, "user", "Tidy the shed"),
    node(2, 1, "assistant", "Tidied."),
    node(3, 2, "user", "Burn it"),
    node(4, 3, "assistant", "Burnt."),
]
ONE_CAVEAT = [
    node(1, None, "user", "Caveat: local commands follow.", isMeta=True),
    node(2, 1, "user", COMMAND),
    node(3, 2, "user", "Tidy the shed"),
    node(4, 3, "assistant", "Tidied."),
    node(5, 1, "user", SHELL),
]


def note(number, parent, kind, **fields):
    return {"type": kind, "uuid": f"uuid-{number}", "parentUuid": f"uuid-{parent}", **fields}


def hook(number, parent, event):
    return note(number, parent, "attachment", attachment={"hookEvent": event})


def prompt(parent):
    return node(9, parent, "user", "Paint it")


BRANCHES = {
    "command": node(5, 2, "user", COMMAND),
    "command as a root": node(5, None, "user", COMMAND),
    "output": node(5, 2, "user", "<local-command-stdout>ok</local-command-stdout>"),
    "shell": node(5, 2, "user", [{"type": "text", "text": SHELL}]),
    "memory": node(5, 2, "user", "<user-memory-input>Be brief</user-memory-input>"),
    "notification": node(5, 2, "user", "<task-notification>done</task-notification>"),
    "another origin": node(5, 2, "user", "Hello", origin={"kind": "channel"}),
    "meta": node(5, 2, "user", "Context", isMeta=True),
    "interruption": node(5, 2, "user", "[Request interrupted by user]"),
    "late result": node(5, 2, "user", [tool_result("t", "late")]),
    "subagent": node(5, 2, "user", "Subtask", isSidechain=True),
    "hook": hook(5, 2, "Stop"),
    "hook's feedback": node(5, 2, "user", "Stop hook feedback:\nTests fail"),
    "progress": note(5, 2, "progress"),
    "summary": node(5, 2, "user", "So far", isCompactSummary=True),
    "unmarked summary": node(5, None, "user", "This session is being continued from another."),
    "replay": node(5, 2, "user", "Burn it", timestamp=WORK[2]["timestamp"]),
}
REWINDS = {
    "prompt": [prompt(2)],
    "prompt in tags": [node(9, 2, "user", "<task>Paint it</task>")],
    "command for the model": [node(9, 2, "user", "<command-message>paint</command-message>")],
    "prompt after a reminder": [
        node(9, 2, "user", ["<system-reminder>a</system-reminder>", "Paint it"])
    ],
    "resumed session": [hook(5, 2, "SessionStart"), prompt(5)],
    "local command first": [
        node(5, 2, "user", "<local-command-caveat>Local</local-command-caveat>", isMeta=True),
        node(6, 5, "user", COMMAND),
        prompt(6),
    ],
}


@sqlite_only
@pytest.mark.parametrize("name", BRANCHES)
def test_another_branch_hides_nothing_nor_does_the_prompt_after_it(store, tmp_path, name):
    assert import_file(store, save(tmp_path, [*WORK, BRANCHES[name], prompt(5)])).retracted == 0


@sqlite_only
@pytest.mark.parametrize("name", REWINDS)
def test_a_prompt_after_going_back_is_a_rewind(store, tmp_path, name):
    assert import_file(store, save(tmp_path, [*WORK, *REWINDS[name]])).retracted == 2
    assert {"Tidied.", "Burn it", "Burnt."} & set(values(store)) == {"Tidied."}


@sqlite_only
def test_a_link_to_before_a_compaction_hides_nothing(store, tmp_path):
    boundary = note(5, 0, "system", subtype="compact_boundary")
    log = [*WORK, boundary, node(6, 2, "user", "Rebuild it"), prompt(5)]
    assert import_file(store, save(tmp_path, log[:-1])).retracted == 0
    assert import_file(store, save(tmp_path, log)).retracted == 1


@sqlite_only
def test_commands_on_one_caveat_hide_nothing_and_a_later_rewind_only_its_own(store, tmp_path):
    log = [*ONE_CAVEAT, node(6, 5, "user", "Burn it"), prompt(5)]
    assert import_file(store, save(tmp_path, log)).retracted == 1
    assert values(store)[1:] == [COMMAND, "Tidy the shed", "Tidied.", SHELL, "Paint it"]


@pytest.fixture
def wrong_import(store, clock):
    """The ids of ONE_CAVEAT, written as 0.2.0 wrote it."""
    ids = []
    for place, each in enumerate(ONE_CAVEAT, 1):
        role, meta = each["type"], {"uuid": each["uuid"]}
        if each.get("isMeta"):
            role, meta["injected"] = "system", "context"
        header = {"key": f"import:{place}:2", "at": datetime.fromisoformat(each["timestamp"])}
        text = each["message"]["content"]
        ids.append(store.messages.append("log", role, text, meta=meta, **header).id)
    store.conversations.retract("log", *ids[1:4])
    clock.advance(seconds=1)
    return ids


def test_importing_again_restores_what_a_false_rewind_hid(store, wrong_import, tmp_path):
    store.conversations.retract("log", wrong_import[0])
    report = import_file(store, save(tmp_path, ONE_CAVEAT))
    assert (report.already, report.restored) == (5, 3)
    assert values(store) == [COMMAND, "Tidy the shed", "Tidied.", SHELL]
    store.messages.append("log", "user", "The app went on")
    store.conversations.retract("log", wrong_import[2])
    events = store.stats().events
    assert import_file(store, save(tmp_path, ONE_CAVEAT)).restored == 0
    assert store.stats().events == events


@sqlite_only
def test_what_the_app_retracts_right_after_a_branch_stays_hidden(store, tmp_path):
    import_file(store, log := save(tmp_path, ONE_CAVEAT))
    store.conversations.retract("log", *(entry.id for entry in entries(store)[1:4]))
    assert import_file(store, log).restored == 0
    assert values(store)[1:] == [SHELL]


@sqlite_only
def test_a_grown_log_that_returns_restores_all_but_what_the_app_retracted(store, tmp_path):
    import_file(store, save(tmp_path, TREE[:5]))
    store.conversations.retract("log", entries(store)[3].id)
    import_file(store, save(tmp_path, TREE))
    assert import_file(store, save(tmp_path, TREE[:5])).restored == 0
    report = import_file(store, save(tmp_path, [*TREE, node(8, 5, "user", "Use a lighter")]))
    assert (report.retracted, report.restored) == (2, 2)
    assert values(store)[2:] == ["Burn it", "no matches", "Use a lighter"]
