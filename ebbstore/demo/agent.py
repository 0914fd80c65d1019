"""The agent. Its tools are real and read Python's standard library; a script plays the model."""

import re
import sysconfig
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

from ebbstore import Attempt

LIBRARY = Path(sysconfig.get_path("stdlib"))
ASK_CLASSES = "Which module of {} defines the most classes?"
ASK_ERRORS = "Which errors does {} raise most?"


def list_files(package: str) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted((LIBRARY / package).glob("*.py"))}


def read_files(package: str) -> dict[str, str]:
    return {name: (LIBRARY / package / name).read_text("utf-8") for name in list_files(package)}


def grep(package: str, word: str, context: int = 3) -> str:
    found = []
    for name, source in read_files(package).items():
        lines = source.splitlines()
        for number, line in enumerate(lines):
            if word in line:
                for near in range(max(0, number - context), min(len(lines), number + context + 1)):
                    found.append(f"{name}{':' if near == number else '-'}{near + 1} {lines[near]}")
    return "\n".join(found)


def research(attempt: Attempt) -> list[str]:
    """Run the tools that the question calls for. Returns the answer, word by word."""
    package = attempt.submission.conversation
    if attempt.submission.message.preview == ASK_CLASSES.format(package):
        answer = _most_classes(attempt, package)
    else:
        answer = _commonest_errors(attempt, package)
    return re.findall(r"\S+\s*", answer)


def _most_classes(attempt: Attempt, package: str) -> str:
    attempt.record(list_files(package), tool="list_files")
    sources = read_files(package)
    attempt.record(sources, tool="read_files")
    classes = Counter({name: source.count("\nclass ") for name, source in sources.items()})
    name, most = classes.most_common(1)[0]
    return f"{name} does, with {most} of the {classes.total()} classes in {len(sources)} modules."


def _commonest_errors(attempt: Attempt, package: str) -> str:
    matches = grep(package, "raise ")
    attempt.record(matches, tool="grep", keep=timedelta(days=10))
    raised = Counter(re.findall(r"(?m)^\S+:\d+ +raise (?:\w+\.)*([A-Z]\w+)", matches))
    commonest = " and ".join(f"{name} ({count})" for name, count in raised.most_common(2))
    return f"Of {raised.total()} raises, most are {commonest}."


def answer(attempt: Attempt, pace: float = 0) -> None:
    """The worker's handler. `pace` is the seconds that a word takes."""
    words = research(attempt)
    with attempt.stream() as stream:
        for word in words:
            stream.append(word)
            time.sleep(pace)
