"""Which branches of a Claude Code log are rewinds, and what a later import does about them."""

import pytest

from ebbstore.importers import import_file
from tests.importers.samples import node, save, tool_result, values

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
