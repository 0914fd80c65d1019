"""Claude Code's logs: messages in records that form a tree, among much bookkeeping.

A prompt typed while the agent was at work has `queued` in its meta. Injected text has `injected`:
"context", "summary", "notification" or "command". A saved result has `saved_as`, or `preview_only`
if its file is not there, as for a subagent's. `uuid` and `sidechain` are kept too, but not fields
such as token usage.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ebbstore import InvalidInput, Meta, Value
from ebbstore.importers import foreign
from ebbstore.importers.claude_turns import Turns
from ebbstore.importers.messages import Messages, injected, meta_of
from ebbstore.importers.parsing import Era, ParsedEntry, ParseState, Record
from ebbstore.toolkit import clean_name

# A log may hold these alone. Other types pass only in a log that has Claude Code's messages.
_BOOKKEEPING = (
    *("summary", "system", "attachment", "progress", "queue-operation", "file-history-snapshot"),
    *("permission-mode", "last-prompt", "custom-title", "ai-title", "agent-name", "tag", "pr-link"),
    *("api-request", "api-request-blob", "api-request-route", "api-request-shape", "atis-latch"),
    *("cost-state", "mode"),
)
_NEVER_BOOKKEEPING = ("message", "tool", "tool_use", "tool_call", "tool_result", "tool_output")
_NOTICE = re.compile(r"\s*<persisted-output>\s*[^\n]{0,200}?saved to: ([^\n]+)")
_FILE_NAME = re.compile(r"\w[\w.-]*")
_COMMAND_OUTPUT = re.compile(
    r"<(local-command|bash)-std(out|err)>.*</\1-std(out|err)>\s*", re.DOTALL
)


class ClaudeCode:
    def __init__(self, state: ParseState, messages: Messages, file: Path) -> None:
        self._state = state
        self._messages = messages
        self._file = file
        self._turns = Turns()
        self._has_messages = self._has_tree = False
        self._doubt: tuple[str, InvalidInput] | None = None

    def read(self, record: Record) -> Iterable[ParsedEntry] | None:
        match record:
            case {"role": _} if not self._may_quote(record):
                return None
            case {"message": {"content": _} as message} if _is_message(record):
                self._has_messages = True
                self._has_tree |= record.keys() >= {"uuid", "parentUuid", "sessionId"}
                entries = list(self._message(record, message))
            case {"type": "user" | "assistant" as role}:
                raise InvalidInput(f"This {role} record has no message with content.")
            case {"type": "system", "content": str(text)} if text:
                at = self._messages.time(record).at
                entries = [ParsedEntry(False, "system", text, at, _origin(record))]
            case {"attachment": {"type": "queued_command", "prompt": _} as command}:
                entries = list(self._queued(record, command))
            case {"message": {"content": _}} if not self._may_quote(record):
                return None
            case {"type": str(kind)} if kind not in _NEVER_BOOKKEEPING:
                if kind not in _BOOKKEEPING and len(record) > 1 and not self._doubt:
                    self._doubt = self._state.place, foreign.unknown(record)
                self._state.skip("record", kind)
                entries = []
            case _:
                return None
        return self._placed(record, entries)

    def finish(self) -> None:
        if self._doubt and not self._has_messages:
            self._state.place, error = self._doubt
            raise error

    def _may_quote(self, record: Record) -> bool:
        """Whether a record that looks like a message can be bookkeeping that quotes one.

        Claude Code puts all that is said in the tree, and marks its bookkeeping with the session.
        """
        beside_tree = "sessionId" in record and record.keys().isdisjoint({"uuid", "parentUuid"})
        kind = record.get("type")
        if not beside_tree or not isinstance(kind, str) or foreign.names_result(kind):
            return False
        return kind in _BOOKKEEPING or self._has_tree

    def _placed(self, record: Record, entries: list[ParsedEntry]) -> list[ParsedEntry]:
        if self._turns.repeats(record, has_entries=bool(entries)):
            if entries:
                self._state.skip("repeated record")
            old = [entry for entry in entries if entry.era is not Era.NEW]
            return [replace(entry, era=Era.OLD, turn=self._turns.of(record)) for entry in old]
        rewind = self._turns.add(record, entries)
        turn = self._turns.of(record)
        entries = [replace(self._whole(record, entry), turn=turn) for entry in entries]
        if rewind:
            entries[0] = replace(entries[0], rewind=rewind)
        return entries

    def _message(self, record: Record, message: Record) -> Iterator[ParsedEntry]:
        role = message.get("role") or record.get("type")
        time = self._messages.time(record)
        for entry in self._messages.entries(role, message, time, _origin(record)):
            if entry.is_output and _failed(record):
                yield entry.revised(meta={**(entry.meta or {}), "is_error": True})
            elif not entry.is_output and role == "user" and (what := _injected(record)):
                yield injected(entry, what)
            else:
                yield entry

    def _queued(self, record: Record, command: Record) -> Iterator[ParsedEntry]:
        """What was typed, or came from a background task, while the agent was at work."""
        meta = meta_of(**_origin(record) or {}, queued=True)
        time, what = self._messages.time(record), _injected(command)
        for entry in self._messages.entries("user", {"content": command["prompt"]}, time, meta):
            yield replace(injected(entry, what) if what else entry, era=Era.NEW)

    def _whole(self, record: Record, entry: ParsedEntry) -> ParsedEntry:
        if not entry.is_output or not (name := _saved_name(entry.value)):
            return entry
        value = _saved_result(self._file, record.get("sessionId"), name)
        meta = {**(entry.meta or {}), "saved_as": name}
        if value is not None:
            return entry.revised(value=value, meta=meta)
        self._state.skip("saved result that is not in the log's folder")
        return entry.revised(meta={**meta, "preview_only": True})


def _is_message(record: Record) -> bool:
    kind = record.get("type") or record["message"].get("role")
    return isinstance(kind, str) and kind.lower() in ("user", "assistant", "system")


def _injected(record: Record) -> str | None:
    match record:
        case {"isCompactSummary": True}:
            return "summary"
        case {"isMeta": True}:
            return "context"
        case {"commandMode": "task-notification"}:
            return "notification"
        case {"origin": {"kind": "task-notification" | "peer"}}:
            return "notification"
        case {"message": {"content": str(text)}} if _COMMAND_OUTPUT.fullmatch(text):
            return "command"
    return None


def _failed(record: Record) -> bool:
    """Not every tool that fails sets `is_error`."""
    match record.get("toolUseResult"):
        case {"interrupted": True} | {"success": False}:
            return True
        case str(text):
            return text.startswith("Error: ")
    return False


def _origin(record: Record) -> Meta | None:
    uuid = clean_name(record.get("uuid"), "")
    return meta_of(uuid=uuid, sidechain=record.get("isSidechain") is True)


def _saved_name(result: object) -> str | None:
    """The file that a large result was saved to, if this is only the notice of that."""
    match result:
        case str(text) | [{"type": "text", "text": str(text)}] if notice := _NOTICE.match(text):
            return clean_name(re.split(r"[/\\]", notice[1].strip())[-1], "unknown")
    return None


def _saved_result(log: Path, session: object, name: str) -> Value | None:
    """A tool's output can forge a notice, so its path is never followed, and neither is a link."""
    for folder in (log.stem, clean_name(session, "")):
        if not (
            _FILE_NAME.fullmatch(name) and (folder == log.stem or _FILE_NAME.fullmatch(folder))
        ):
            continue
        with suppress(OSError, RuntimeError):  # the second is a loop of links
            file = log.parent.resolve() / folder / "tool-results" / name
            if file.resolve() == file and file.is_file():
                data = file.read_bytes()
                with suppress(UnicodeDecodeError):
                    return data.decode()
                return data
    return None
