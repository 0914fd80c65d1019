"""The format version, and the numbered migrations that lead to it."""

import secrets
from collections.abc import Callable
from importlib.resources import files

from ebbstore.domain.errors import InvalidInput, UnsupportedFormat
from ebbstore.infrastructure.database import settings
from ebbstore.projections.view import Sql

# Named one by one, so that a stray file in the folder is never taken for a format.
_SCRIPTS = ("0001_log_and_sidecars.sql", "0002_sealed_pages.sql", "0003_views.sql")
_CARRY_OVER = "-- The rows are carried over here."
MIGRATIONS = [(files(__package__) / "migrations" / name).read_text("utf-8") for name in _SCRIPTS]


def current_format() -> int:
    return len(MIGRATIONS)


def check_format(name: str, version: int, *, read_only: bool = False) -> None:
    if version > current_format():
        raise UnsupportedFormat(
            f"{name} has format {version}, and this ebbstore reads up to {current_format()}. "
            "Upgrade ebbstore."
        )
    if read_only and version < current_format():
        raise UnsupportedFormat(f"{name} has an older format. Open it for writing to migrate it.")


def migrate(
    sql: Sql, version: int, values: str | None, carry_over: Callable[[], None] = lambda: None
) -> None:
    """The tables of facts. `carry_over` does what a script cannot, where the script says so."""
    for script in MIGRATIONS[version:]:
        before, carries_rows, after = script.partition(_CARRY_OVER)
        sql.define(before)
        if carries_rows:
            carry_over()
            sql.define(after)
    if version == 0:
        settings.put(sql, id=secrets.token_hex(16), values=values or "")


def check_values(name: str, found: dict[str, str], values: str | None) -> None:
    stored = found.get("values") or None
    if stored != values:
        place = f"in {stored}" if stored else "in the database"
        remedy = f"with values={stored!r}" if stored else "without `values`"
        raise InvalidInput(f"{name} keeps its values {place}. Open it {remedy}.")
