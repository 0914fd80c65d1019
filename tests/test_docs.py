"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import dataclasses
import inspect
import re

import pytest
from typer.main import get_command

import ebbstore
from ebbstore import toolkit
from ebbstore.cli import app
from tests.support import ROOT, output_of

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
LINKING = PAGES | {"CHANGELOG.md": ROOT / "CHANGELOG.md"}
REFERENCE = PAGES["api.md"].read_text()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(default=p.empty, annotation=p.empty) for p in parameters])


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join([*examples(page), "print('reached the end')"]))
    run = "import runpy; runpy.run_path('page.py', run_name='__main__')"
    assert output_of(run, cwd=tmp_path).endswith("reached the end\n")


@pytest.mark.parametrize("page", LINKING)
def test_links_lead_to_files_and_headings_that_exist(page):
    text = re.sub(r"```.*?```", "", LINKING[page].read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = LINKING[page].parent / path if path else LINKING[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    pages = list((ROOT / "docs").rglob("*.md"))
    assert len(PAGES) == len(pages) + 1, "Two pages have one name."
    assert [page for page in pages if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_readme_repeats_the_current_figures():
    rows = re.findall(r"^\|.*(?:as fast|of it) \|", PAGES["README.md"].read_text(), re.MULTILINE)
    assert rows and [row for row in rows if row not in PAGES["performance.md"].read_text()] == []


@pytest.mark.parametrize("name", ebbstore.__all__)
def test_the_reference_has_every_public_name_and_field(name):
    assert re.search(rf"\b{name}\b", REFERENCE)
    if dataclasses.is_dataclass(record := getattr(ebbstore, name)):
        fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(record))
        assert f"| `{name}` | {fields} |" in REFERENCE


@pytest.mark.sqlite_only
def test_the_reference_has_every_call_with_its_arguments(store):
    store.submissions.admit("chat", "hello")
    attempt = store.submissions.claim("worker")
    owners = {"": store, "attempt.": attempt, "writer.": attempt.stream()}
    owners |= {f"{n}.": part for n, part in vars(store).items() if n not in ("name", "_inner")}
    for prefix, owner in owners.items():
        for name, method in inspect.getmembers(owner, inspect.ismethod):
            if not name.startswith("_"):
                assert f"`{prefix}{name}{arguments(method)}`" in REFERENCE


@pytest.mark.parametrize("name", toolkit.__all__)
def test_the_reference_has_the_toolkit_with_its_arguments_and_limits(name):
    tool = getattr(toolkit, name)
    row = f"| `{name}{arguments(tool)}` |" if callable(tool) else f"| `{name}` | {tool}:"
    assert row in REFERENCE


def test_the_reference_has_every_command():
    commands = get_command(app).commands
    page = PAGES["command-line.md"].read_text().partition("\n## ")[0]
    assert len(commands) > 20
    assert [name for name in commands if not re.search(rf"[|,] `{name}[ `]", page)] == []


@pytest.mark.parametrize("field", dataclasses.fields(ebbstore.Limits), ids=lambda f: f.name)
def test_the_reference_has_the_default_of_each_limit(field):
    number, unit = re.search(rf"\| ([\d,]+) ?(\w*) \| `{field.name}` \|", REFERENCE).groups()
    assert int(number.replace(",", "")) * {"": 1, "MiB": 2**20, "GiB": 2**30}[unit] == field.default
