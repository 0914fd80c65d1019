"""A session store for the Claude Agent SDK."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote

from cachetools import LRUCache
from claude_agent_sdk import (
    SessionKey,
    SessionListSubkeysKey,
    SessionStore,
    SessionStoreEntry,
    SessionStoreListEntry,
    SessionSummaryEntry,
    fold_session_summary,
)

from ebbstore import AsyncStore, Erased, InvalidInput, LimitExceeded, Meta
from ebbstore.integrations.core.journal import EntrySpec, Journals, MarkedEntry, RunState
from ebbstore.integrations.core.tool_results import (
    MessageJournal,
    Path,
    Place,
    SplitMessage,
    is_bulk,
    load_all,
    split,
)
from ebbstore.toolkit import Bridge, check_json, check_name, check_thread_id, wrong_type
from ebbstore.toolkit.questions import REMOVED

_MAIN = ""  # the subpath of the main transcript
_CALL_SEARCH_LIMIT = 50
_OPENING = 8  # entries at the start of a chain, of which a fork holds some
_REMEMBERED = 50_000


class EbbSessionStore(SessionStore):
    """A session and its subagents are one conversation. `keep` replaces Retention.outputs."""

    def __init__(self, store: AsyncStore, *, keep: timedelta | None = None) -> None:
        self._store, self._sessions = store, Journals(_Session, Bridge(store), keep)
        # With `fork_session=True`, a fork names no source, but repeats the uuids just loaded.
        self._loaded = LRUCache[str, str](_REMEMBERED)
        self._orphans = LRUCache[str, bool](_REMEMBERED)  # forks whose source was erased first

    async def conversation(self, key: SessionKey) -> str:
        """The conversation that holds the session now."""
        return await self._store.conversations.of_thread(_id(key))

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Add all of the entries, or none. One whose uuid is stored already is left out."""
        id, subpath = _id(key), _subpath(key)
        if not isinstance(entries, list | tuple):
            raise wrong_type("entries", "a list", entries)
        for entry in entries:
            if not isinstance(entry, dict):
                raise wrong_type("Each entry", "a dict", entry)
            check_json(entry)
        origin = self._forked_from(key, entries) if subpath == _MAIN else None
        source = await self._sessions.use(origin, _Session.as_source) if origin else None
        if source and source.is_empty and any(_uuid(each) in self._loaded for each in entries):
            self._orphans[id] = True
            await self._sessions.use(id, _Session.lose_source)
        is_orphan = id in self._orphans
        await self._sessions.use(
            id, lambda session: session.extend(key, entries, source, is_orphan)
        )

    def _forked_from(self, key: SessionKey, entries: Sequence[Mapping[str, Any]]) -> str | None:
        for entry in entries:
            origin = self._loaded.get(_uuid(entry) or "")
            match entry:
                case {"forkedFrom": {"sessionId": str(id)}} if not origin:
                    with suppress(InvalidInput, LimitExceeded):
                        origin = _id({**key, "session_id": id})
            if origin:
                return None if origin == _id(key) else origin
        return None

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        async def load(session: _Session) -> list[SessionStoreEntry] | None:
            transcript = session.transcripts.get(_subpath(key))
            return await load_all(session, transcript.lines) if transcript else None

        entries = await self._sessions.use(id := _id(key), load)
        if entries and _subpath(key) == _MAIN:
            self._loaded.update(dict.fromkeys(_openings(entries), id))
        return entries

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        summaries = await self.list_session_summaries(project_key)
        return [{"session_id": each["session_id"], "mtime": each["mtime"]} for each in summaries]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        lasts = self._sessions.last_records(_prefix(project_key))
        return [summary async for _, at, record in lasts if (summary := _summary(at, record))]

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        async def subpaths(session: _Session) -> list[str]:
            return [subpath for subpath in session.transcripts if subpath != _MAIN]

        return await self._sessions.use(_id(key), subpaths)

    async def delete(self, key: SessionKey) -> None:
        """Erase the session. With a subpath, retract that transcript."""

        async def delete(session: _Session) -> None:
            if _subpath(key) == _MAIN:
                await session.erase()
                for uuid in [uuid for uuid, id in self._loaded.items() if id == session.id]:
                    del self._loaded[uuid]  # the caller may be moving it to another key
            elif transcript := session.transcripts.get(_subpath(key)):
                ids = [line.item.id for line in transcript.lines]
                ids += [output.id for line in transcript.lines for output in line.outputs]
                await session.commit([], session.unchanged(), retract=ids)

        await self._sessions.use(_id(key), delete)


class _Source(NamedTuple):
    conversation: str
    is_empty: bool
    deadlines: dict[tuple[str | None, str], datetime | None]  # by uuid, and a result's path


@dataclass
class _Transcript:
    lines: list[SplitMessage] = field(default_factory=list)
    uuids: set[str | None] = field(default_factory=set)


class _Session(MessageJournal):
    MARK, ROLE = "claude_agent_sdk", "session"

    def reset(self) -> None:
        super().reset()
        self.transcripts: dict[str, _Transcript] = {}
        self._summary: SessionSummaryEntry | None = None

    def add_message(self, message: SplitMessage) -> None:
        transcript = self.transcripts.setdefault(message.item.note["subpath"], _Transcript())
        transcript.lines.append(message)
        transcript.uuids.add(message.item.note["uuid"])

    def filled(self, outline: Meta, role: str) -> Meta:
        fills: Meta = {"tool_use": {"input": {}}, "tool_result": {"content": REMOVED}}
        if isinstance(message := outline.get("message"), dict):
            text = {"type": "text", "text": REMOVED}
            message["content"] = [
                block | fills[block["type"]] if block.get("type") in fills else dict(text)
                for block in message.get("content", ())
            ] or REMOVED
        return {"type": role} | outline

    def add_record(self, item: MarkedEntry, record: Meta) -> None:
        self._summary = _summary(item.at, record)

    def unchanged(self) -> Meta:
        """A subagent's record repeats the summary, so that a listing reads only the last."""
        return {"earlier": self._summary}

    async def as_source(self) -> _Source:
        lines = self.transcripts.get(_MAIN, _Transcript()).lines
        due = await self.deadlines([output for line in lines for output in line.outputs])
        deadlines = {
            (line.item.note["uuid"], str(output.note["path"])): due.get(output.id)
            for line in lines
            for output in line.outputs
        }
        return _Source(self.name, self._is_empty, deadlines)

    @property
    def _is_empty(self) -> bool:
        return not any(self.transcripts.get(_MAIN, _Transcript()).uuids)

    async def lose_source(self) -> None:
        """A copy that came after its source's erasure would have no owner, and outlive it."""
        if self._is_empty:
            raise Erased(f"Session {self.id!r} is a fork of one that was erased meanwhile.")

    async def extend(
        self,
        key: SessionKey,
        entries: list[SessionStoreEntry],
        source: _Source | None,
        is_orphan: bool,
    ) -> None:
        self._refuse_late(entries, is_orphan)
        transcript = self.transcripts.get(subpath := _subpath(key), _Transcript())
        deadlines = source.deadlines if source else {}
        added, uuids, tools = [], set(), dict[str, object]()
        specs: list[EntrySpec] = []
        for entry in entries:
            uuid = _uuid(entry)
            if uuid and (uuid in uuids or uuid in transcript.uuids):
                continue
            added.append(entry)
            uuids.add(uuid)
            tools |= _calls(entry)
            results = await self._results(entry, tools, transcript)
            results += _words(entry) if self.is_in_a_turn and subpath == _MAIN else []
            for spec in split(
                entry.get("type"), entry, {"subpath": subpath, "uuid": uuid}, results
            ):
                until = deadlines.get((_original(entry), str(spec.note.get("path"))))
                specs.append(spec._replace(until=until))
        if added:
            if source and not any(transcript.uuids):
                await self.descend_from(source.conversation)
            record, state = self.unchanged(), None
            if subpath == _MAIN:
                record = {"summary": fold_session_summary(self._summary, key, added)}
                state = _state_after(added)
            await self.commit(specs, record, state=state)

    def _refuse_late(self, entries: Sequence[Mapping[str, Any]], is_orphan: bool) -> None:
        """A run that outlives its session would write the rest of it to the next one."""
        was_deleted = self.name not in (self.id, f"{self.id}~0")
        if (was_deleted or is_orphan) and self._is_empty:
            first = next((entry for entry in entries if "parentUuid" in entry), {})
            if first.get("parentUuid") or first.get("isSidechain"):
                raise Erased(f"Session {self.id!r} was deleted while this run was using it.")

    async def _results(
        self, entry: Mapping[str, Any], tools: dict[str, object], transcript: _Transcript
    ) -> list[Place]:
        results: list[Place] = []
        for index, block in _blocks(entry, "tool_result"):
            call = str(block.get("tool_use_id"))
            for line in reversed(transcript.lines[-_CALL_SEARCH_LIMIT:]):
                if call not in tools and line.item.name == "assistant":
                    tools |= _calls(await self.read(line.item))
            results.append(Place(["message", "content", index, "content"], tools.get(call)))
        if results:
            # The CLI keeps more of a result beside the message, such as a copy for display.
            # That one, `toolUseResult`, is text when a tool has failed.
            return results + [
                Place([name], results[0].tool, name != "toolUseResult" and isinstance(value, dict))
                for name, value in entry.items()
                if name != "message" and is_bulk(value)
            ]
        match entry:  # what a tool has added as a message of its own
            case {"isMeta": True, "sourceToolUseID": str(call), "message": {"content": content}}:
                if is_bulk(content):
                    return [Place(["message", "content"], tools.get(call))]
        return []


def _words(entry: Mapping[str, Any]) -> list[Place]:
    """Where it has the user's prompt or the model's text."""
    repeats = {"user": "question", "assistant": "answer"}.get(str(entry.get("type")))
    paths: list[Path] = [["message", "content", n, "text"] for n, _ in _blocks(entry, "text")]
    match entry:
        case {"message": {"content": str()}}:
            paths = [["message", "content"]]
    return [Place(p, None, repeats=repeats) for p in paths if repeats and not entry.get("isMeta")]


def _state_after(entries: Sequence[Mapping[str, Any]]) -> RunState | None:
    """A session waits from a call that a hook has deferred until the model speaks again."""
    for entry in reversed(entries):
        match entry:
            case {"attachment": {"type": "hook_deferred_tool"}}:
                return RunState.WAITING
            case {"type": "assistant"}:
                return RunState.OVER
    return None


def _uuid(entry: Mapping[str, Any], field: str = "uuid") -> str | None:
    return _short(uuid, 64) if isinstance(uuid := entry.get(field), str) and uuid else None


def _original(entry: Mapping[str, Any]) -> str | None:
    """The uuid that a fork's entry has in its source."""
    stamp = entry.get("forkedFrom")
    return _uuid(stamp, "messageUuid") if isinstance(stamp, dict) else _uuid(entry)


def _openings(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """A chain starts with the session, and again at each compaction."""
    left = _OPENING
    for entry in entries:
        left = _OPENING if entry.get("parentUuid", "") is None else left
        if left and (uuid := _uuid(entry)):
            left -= 1
            yield uuid


def _blocks(entry: Mapping[str, Any], kind: str) -> Iterator[tuple[int, dict[str, Any]]]:
    match entry:
        case {"message": {"content": list(blocks)}}:
            for index, block in enumerate(blocks):
                if isinstance(block, dict) and block.get("type") == kind:
                    yield index, block


def _calls(entry: Mapping[str, Any]) -> dict[str, object]:
    return {str(block.get("id")): block.get("name") for _, block in _blocks(entry, "tool_use")}


def _summary(at: datetime, record: Meta) -> SessionSummaryEntry | None:
    summary: SessionSummaryEntry | None = record.get("earlier")
    if "summary" in record:
        summary = record["summary"] | {"mtime": int(at.timestamp() * 1000)}
    return summary


def _short(text: str, most: int) -> str:
    """A shortened text is longer than `most`, so it cannot equal one that was left whole."""
    if len(text) <= most:
        return text
    return text[: most - 31] + sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _prefix(project_key: object) -> str:
    if not isinstance(project_key, str):
        raise wrong_type("project_key", "a str", project_key)
    return _short(quote(project_key, safe="", errors="surrogatepass"), 128) + "/"


def _id(key: Mapping[str, object]) -> str:
    if not isinstance(key, Mapping):
        raise wrong_type("key", "a SessionKey", key)
    session_id = check_name(key.get("session_id"), "session_id")
    return check_thread_id(_prefix(key.get("project_key")) + _short(session_id, 100), "key")


def _subpath(key: Mapping[str, object]) -> str:
    return _MAIN if key.get("subpath") is None else check_name(key["subpath"], "subpath")
