"""Items of an Agents SDK history."""

BIG = "start " + "x" * 50_000 + " end"


def user(text):
    return {"content": text, "role": "user"}


def call(id, name="read"):
    return {"type": "function_call", "call_id": id, "name": name, "arguments": "{}"}


def result(id, output="ok", /, **fields):
    return {"call_id": id, "output": output, "type": "function_call_output", **fields}


def _result(type, output, **fields):
    return {"type": type, "call_id": "c", "output": output, **fields}


LARGE_RESULTS = {
    "function": result("c", BIG, id="fc_1", status="completed"),
    "function with blocks": result("c", [{"type": "input_text", "text": BIG}]),
    "function with large fields": result("c", BIG, status="completed", extra={"note": "n" * 9000}),
    "custom": _result("custom_tool_call_output", BIG),
    "local shell": _result("local_shell_call_output", BIG, id="ls_1"),
    "patch": _result("apply_patch_call_output", BIG, status="failed"),
    "shell": _result(
        "shell_call_output",
        [{"stdout": BIG, "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}],
        max_output_length=100_000,
    ),
    "computer": _result(
        "computer_call_output",
        {"type": "computer_screenshot", "image_url": "data:image/png;base64," + "A" * 50_000},
        acknowledged_safety_checks=[{"id": "check"}],
    ),
    "program": {
        "type": "program_output",
        "id": "p",
        "call_id": "c",
        "result": BIG,
        "status": "completed",
    },
    "hosted MCP": {
        "type": "mcp_call",
        "id": "m",
        "name": "search",
        "arguments": "{}",
        "server_label": "docs",
        "output": BIG,
    },
}

AWKWARD_ITEMS = [
    user("NUL \x00, a lone \udc80 and 🙂"),
    user([{"type": "input_image", "image_url": "data:image/png;base64," + "A" * 60_000}]),
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e" * 5000},
    call("n" * 5000, name="bad \ud83d name" * 40),
    result("n" * 5000),
    call("empty", name=""),
    result("empty", ""),
    result("none", None),
    result("odd", "\udc80", count=2**80, loss=float("inf"), note="\x00\udcff"),
    result("wide", "small", provider_data={"blob": "b" * 9000}),
    {"type": "from_a_later_sdk", "output": "kept as a message"},
    {},
]
