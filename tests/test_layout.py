"""The rules of the layout that import-linter has no contract for."""

import ast
import graphlib
import re
import tomllib

import grimp

from tests.harness.internals import MIGRATIONS, VIEWS
from tests.support import ROOT

SIDECARS = "infrastructure/blobs", "infrastructure/copying", "infrastructure/format1"
OWNERS = {
    "events": "infrastructure/eventlog",
    "pages": "infrastructure/eventlog",
    "secrets": ("infrastructure/database", "infrastructure/eventlog"),
    "salts": ("infrastructure/database",),
    "freed": "infrastructure/eventlog",
    "scrubs": "infrastructure/eventlog",
    "blobs": SIDECARS,
    "parts": SIDECARS,
    "usage": "infrastructure/blobs",
    "segments": "infrastructure/chunks",
    "settings": "infrastructure/database",
    **{table: "projections" for view in VIEWS for table in view.tables},
}


def texts(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield path.relative_to(ROOT).as_posix(), node.value


def test_each_tables_sql_lives_in_one_package():
    assert set(re.findall(r"CREATE TABLE (\w+)", "".join(MIGRATIONS))) <= set(OWNERS)
    uses = {
        (table, path)
        for folder in ("domain", "projections", "infrastructure", "ebbstore")
        for path, text in texts(folder)
        for table in re.findall(r"\b(?:FROM|JOIN|INTO|UPDATE) (\w+)", text)
        if table in OWNERS and not re.match("ebbstore/(infrastructure|projections)/", path)
    }
    assert {table for table, _ in uses} == set(OWNERS)
    assert [(table, path) for table, path in uses if not path.startswith(OWNERS[table])] == []


def test_the_layers_above_storage_hold_no_sql():
    sql = re.compile(r"\b(SELECT|INSERT INTO|UPDATE \w+ SET|DELETE FROM|CREATE TABLE)\b")
    folders = ("domain", "ebbstore/application", "ebbstore/api", "ebbstore/worker")
    assert [path for folder in folders for path, text in texts(folder) if sql.search(text)] == []


def test_no_import_cycle_remains_even_under_type_checking():
    graph = grimp.build_graph("ebbstore", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "ebbstore.infrastructure.commit.writer" in imports
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError


def test_no_use_case_is_given_the_whole_engine():
    graph = grimp.build_graph("ebbstore", cache_dir=None)
    users = graph.find_modules_that_directly_import("ebbstore.application.engine")
    assert users == {"ebbstore.api.bridge", "ebbstore.api.store"}


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(("ebbstore", *path.parent.relative_to(ROOT).parts)).replace(
            "ebbstore.ebbstore", "ebbstore"
        )
        for top in ("ebbstore", "domain", "infrastructure", "projections")
        for path in (ROOT / top).rglob("__init__.py")
    }
    assert set(listed) == found
