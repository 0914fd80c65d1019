"""Imports Claude Code logs, OpenAI chat messages and Agents SDK session databases."""

from ebbstore.importers.importing import ImportReport, import_file

__all__ = ["ImportReport", "import_file"]
