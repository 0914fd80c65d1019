"""The chat's agent. For a real model, give `Agent` its name in place of `Scripted`."""

from typing import Any

from agents import Agent, function_tool

from ebbstore.demo.scripted_model import Scripted, call
from ebbstore.integrations.openai_agents import at_most_once


@function_tool
def search(query: str) -> str:
    """Search the web."""
    return "".join(f"result {n:4} of 2000 for {query!r}\n" for n in range(1, 2001))


@at_most_once
@function_tool(needs_approval=True)
def send_email(to: str, text: str) -> str:
    """Send an email."""
    return f"Sent to {to}."  # only pretends


def reply(items: list[Any]) -> Any:
    """What the scripted model says to a history."""
    questions = [item["content"] for item in items if item.get("role") == "user"]
    text = questions[-1] if isinstance(questions[-1], str) else questions[-1][0].get("text")
    if not text or text.startswith("[The file "):
        return "I have your upload. What should I do with it?"
    result = items[-1].get("output")
    if "email" in text.lower():
        if result is None:
            return ["I need your approval.", call("send_email", to="ada@example.com", text=text)]
        return "The email is on its way." if result.startswith("Sent") else "I sent nothing."
    if result is None:
        return call("search", query=text[:40])
    return (
        f"You said: {text}\n\nThat is message {len(questions)} of this chat. I am a script, so I "
        "have no opinion on it. But each of these words was on disk before you saw it. Reload the "
        "page while I talk, and I carry on where I was. Kill my process, and another one finishes "
        "this answer without searching again."
    )


agent = Agent(name="assistant", model=Scripted(reply, pause=0.06), tools=[search, send_email])
