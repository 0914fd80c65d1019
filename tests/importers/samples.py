"""Small transcripts, and a way to see what an import made of one."""

import base64
import json

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
PNG_BASE64 = base64.b64encode(PNG).decode()


def record(number, role, content, **fields):
    return {
        "type": role,
        "uuid": f"uuid-{number}",
        "timestamp": f"2025-03-01T10:00:{number:02}.250Z",
        "message": {"role": role, "content": content},
        **fields,
    }


def tool_use(id, name):
    return {"type": "tool_use", "id": id, "name": name, "input": {"path": "café.txt"}}


def tool_result(id, content, **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def tool_call(id, name):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}}


def said(text, role="user"):
    return {"role": role, "content": text}


def answer(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


CLAUDE = [
    {"type": "summary", "summary": "A look at a file"},
    record(1, "user", "What is in café.txt? 🙂"),
    record(2, "assistant", [{"type": "text", "text": "Let me see."}, tool_use("t1", "Read")]),
    record(3, "user", [tool_result("t1", "one\r\ntwo\u2028three")]),
    record(4, "assistant", [tool_use("t2", "Grep")]),
    record(5, "user", [tool_result("t2", [{"type": "text", "text": "no"}], is_error=True)]),
    record(6, "assistant", [{"type": "text", "text": "Trois lignes, voilà."}]),
]

CHAT = [
    said("Be brief.", "system"),
    said("What is in café.txt? 🙂"),
    {"role": "assistant", "content": None, "tool_calls": [tool_call("c1", "read")]},
    answer("c1", "one\r\ntwo\u2028three"),
    said("Trois lignes, voilà.", "assistant"),
]


def lines(records):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records)


def save(folder, content, name="log.jsonl"):
    """`content` is bytes, text, or records to write as JSON Lines."""
    content = lines(content) if isinstance(content, list) else content
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def entries(store, conversation="log"):
    return store.conversations.timeline(conversation, limit=10_000, full=True, budget=None)


def contents(store, conversation="log"):
    return [(e.kind, e.role or e.tool, e.value) for e in entries(store, conversation)]
