"""A model's provider on loopback, which speaks OpenAI's chat completions and is as strict."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, groupby

STALL = object()  # in a reply: send nothing more until the provider is released


class TooMany(Exception):
    """A script raises it for a 429."""


def call(tool, **arguments):
    return {"name": tool, "arguments": json.dumps(arguments)}


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def results(messages):
    """Those since the user last spoke."""
    start = max(n for n, message in enumerate(messages) if message["role"] == "user")
    return [text_of(message) for message in messages[start:] if message["role"] == "tool"]


def story(messages):
    """A line for each text, call and result. Parallel calls may end in any order."""
    lines, runs = [], groupby(messages, lambda message: message["role"] == "tool")
    for message in [
        m for is_result, run in runs for m in (sorted(run, key=text_of) if is_result else run)
    ]:
        lines += [text_of(message)] * bool(text_of(message))
        lines += [f"{each['function']['name']}()" for each in message.get("tool_calls") or ()]
    return lines


def _unpaired(messages):
    waiting = set()
    for message in messages:
        if message["role"] == "tool" and message["tool_call_id"] in waiting:
            waiting.remove(message["tool_call_id"])
        elif waiting or message["role"] == "tool":
            return True
        else:
            waiting = {each["id"] for each in message.get("tool_calls") or ()}
    return bool(waiting)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        provider = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        provider.requests.append(request)
        if _unpaired(request["messages"]):
            return self._refuse(400, "Each tool call must be followed by its result.")
        try:
            reply = provider.script(request["messages"])
        except TooMany as error:
            return self._refuse(429, "Slow down.", *error.args)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        calls = count()
        for part in reply if isinstance(reply, list) else [reply]:
            if part is STALL:
                return provider.released.wait(60)
            if isinstance(part, str):
                self._send({"role": "assistant", "content": part})
            else:
                made = {"id": f"call_{next(provider.ids)}", "type": "function", "function": part}
                self._send({"role": "assistant", "tool_calls": [{"index": next(calls), **made}]})
        usage = {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13}
        usage["prompt_tokens_details"] = {"cached_tokens": 4}
        self._send({}, "tool_calls" if next(calls) else "stop", usage=usage)
        return self.wfile.write(b"data: [DONE]\n\n")

    def _send(self, delta, finish=None, **more):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        about = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
        self.wfile.write(f"data: {json.dumps(about | {'choices': [choice]} | more)}\n\n".encode())

    def _refuse(self, status, text, retry_after=None):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        if retry_after:
            self.send_header("retry-after", retry_after)
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": text}}).encode())

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    """`script` gives the reply to some messages: a text, a call, or a list of those."""

    def __init__(self, script=lambda messages: "Ok."):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.ids = script, [], count()
        self.url, self.released = f"http://127.0.0.1:{self.server_port}/v1", threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def replies(self, *replies):
        """The nth follows n results."""
        self.script = lambda messages: replies[len(results(messages))]

    @property
    def prompt(self):
        return self.requests[-1]["messages"]

    def handle_error(self, *_):
        """A client that is stopped or killed just goes away."""

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()
