"""The Python end of pages.js."""

import json
import time
from uuid import uuid4

import pytest

INTERRUPTED = "The answer was interrupted."
revealing = pytest.mark.parametrize("options", [{"reveal_tools": True}], ids=["revealing"])


def said(messages):
    return ["".join(p["text"] for p in m["parts"] if p["type"] == "text") for m in messages]


class Page:
    """It loads the chat's history. With `resumes`, it follows the manual after an error."""

    def __init__(self, node, api, id="chat", resumes=True):
        self._node, self._name = node, uuid4().hex
        self._ask("open", {"api": api, "id": id, "resumes": resumes})

    def _ask(self, command, *args):
        print(json.dumps([command, self._name, *args]), file=self._node.stdin, flush=True)
        return json.loads(self._node.stdout.readline())

    def call(self, method, argument=None):
        """Starts a method of the client, and does not wait for it."""
        self._ask("call", method, argument)
        return self

    def send(self, text, **more):
        return self.call("sendMessage", {"text": text, **more})

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(view := self._ask("look")):
            assert time.monotonic() < deadline, view
            time.sleep(0.02)
        return view

    def shows(self, *texts):
        return self.until(lambda view: said(view["messages"]) == list(texts))

    def done(self):
        return self.until(lambda view: not view["busy"])

    def validate(self):
        self._ask("validate")

    def close(self):
        self._ask("close")
