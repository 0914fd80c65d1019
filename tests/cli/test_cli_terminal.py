"""The command as a process of its own, on a real terminal and on real pipes."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from tests.support import noise

pytestmark = pytest.mark.sqlite_only

COMMAND = [sys.executable, "-m", "ebbstore"]
HOSTILE = "\x1b]0;x\x07\x9b2J\u202e\r\b[bold red]y[/] :smile:"
VISIBLE = r"\x1b]0;x\x07\x9b2J\u202e\r\x08[bold red]y[/] :smile:"


def start(*arguments, **options):
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "200"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    options["env"] = environment | options.get("env", {})
    return subprocess.Popen([*COMMAND, *map(str, arguments)], stdin=subprocess.DEVNULL, **options)


def on_a_terminal(*arguments):
    """What the terminal was sent, less the colours and the progress bar's cursor movements."""
    ours, theirs = pty.openpty()
    sent = b""
    with start(*arguments, stdout=theirs, stderr=theirs), open(ours, "rb", 0) as screen:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            while piece := screen.read(65536):
                sent += piece
    return re.sub(r"\x1b\[(?:[0-9;]*m|\?25[lh]|1A|2K)|\r", "", sent.decode())


def assert_harmless(screen):
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", screen)


@pytest.mark.parametrize(
    ("arguments", "places"),
    [
        (["ls"], 1),
        (["show", HOSTILE, "--previews"], 6),
        (["log"], 5),
        (["erase", HOSTILE], 1),
    ],
    ids=["ls", "show", "log", "erase"],
)
def test_stored_text_takes_no_effect_on_a_terminal(store, url, arguments, places):
    store.outputs.record(HOSTILE, HOSTILE, tool=HOSTILE)
    store.messages.append(HOSTILE, HOSTILE, HOSTILE)
    store.submissions.admit(HOSTILE, HOSTILE)
    store.submissions.claim(HOSTILE).fail(HOSTILE)
    screen = on_a_terminal(arguments[0], url, *arguments[1:])
    assert_harmless(screen)
    assert screen.count(VISIBLE) == places


def test_cat_to_a_terminal_shows_controls_and_stray_bytes_as_escapes(store, url):
    message = store.messages.append("c", "user", f"{HOSTILE}\r\n\té🙂".encode() + b"\x9b\xff")
    assert on_a_terminal("cat", url, message.id) == f"{VISIBLE}\n\té🙂\\x9b\\xff\n"


def test_file_names_take_no_effect_in_progress_results_or_errors(url, tmp_path):
    name = "\x1b]0;x\x07\u202e[red]\n"
    good, bad = tmp_path / f"{name}.json", tmp_path / f"{name}\udcff.json"
    good.write_text(json.dumps([{"role": "user", "content": "hello"}]))
    bad.write_text("{oops")
    screen = on_a_terminal("import", url, good, bad) + on_a_terminal("ls", tmp_path / name)
    assert_harmless(screen)
    visible = r"\x1b]0;x\x07\u202e[red]\n"
    assert f"{visible}.json: 1 message and 0 outputs added to {visible}\n" in screen
    assert f"There is no store at {tmp_path}/{visible}. Check" in screen
    assert screen.count("error: ") == 2
    assert ".json: writing ━" in screen


def test_long_commands_show_progress_on_a_terminal_only(cli, store, url, tmp_path):
    store.messages.append("c", "user", noise(10_000))
    assert re.search("Verifying: values ━+ 100%", on_a_terminal("verify", url))
    assert re.search("Rebuilding: events ━+ 100%", on_a_terminal("rebuild", url))
    assert re.search("Copying: .* ━+ 100%", on_a_terminal("backup", url, tmp_path / "copy.db"))
    assert re.search("Erasing 1 of 1.* ━+", on_a_terminal("erase", url, "c", "--yes"))
    assert cli("verify", url).err == ""


@pytest.mark.parametrize("arguments", [["cat", "{id}"], ["log"], ["log", "--json"]])
def test_a_closed_pipe_ends_the_command_quietly(store, url, arguments):
    id = store.messages.append("c", "user", noise(400_000)).id
    reader, writer = os.pipe()
    os.close(reader)
    rest = [argument.format(id=id) for argument in arguments[1:]]
    with start(arguments[0], url, *rest, stdout=writer) as process:
        os.close(writer)
        assert process.communicate()[1] == b""
    assert process.returncode == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_an_error(store, url):
    with open("/dev/full", "w") as full, start("stats", url, "--json", stdout=full) as process:
        assert process.communicate()[1] == b"error: No space left on device\n"
    assert process.returncode == 1


def test_a_terminal_without_unicode_gets_escapes(store, url):
    store.messages.append("näme 🙂", "user", "hello")
    with start("ls", url, env={"PYTHONIOENCODING": "ascii"}) as process:
        assert process.communicate()[0].endswith(b"n\\xe4me \\U0001f642\n")


def test_log_follow_prints_new_events_at_once_until_interrupted(store, url, request):
    # A suite run in the background ignores SIGINT, and its children would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    store.messages.append("c", "user", "before")
    with start("log", url, "c", "--follow", "--json") as process:
        try:
            assert json.loads(process.stdout.readline())["position"] == 1
            store.messages.append("other", "user", "not asked for")
            store.messages.append("c", "user", "after")
            assert json.loads(process.stdout.readline())["position"] == 3
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == (b"", b"")
        finally:
            process.kill()
    assert process.returncode == 130


def test_following_a_conversation_ends_with_its_erasure(store, url):
    store.messages.append("c", "user", "before")
    with start("log", url, "c", "--follow", "--json") as process:
        try:
            process.stdout.readline()
            store.conversations.erase("c")
            last = json.loads(process.communicate(timeout=60)[0])
        finally:
            process.kill()
    assert (last["topic"], process.returncode) == ("ebb.conversation.erased", 0)
