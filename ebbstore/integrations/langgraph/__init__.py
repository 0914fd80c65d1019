"""LangGraph: a whole turn as a worker's handler, and a saver that stores each message once."""

from ebbstore.integrations.langgraph.saver import EbbSaver
from ebbstore.integrations.langgraph.tools import at_most_once, needs_approval, output_tools
from ebbstore.integrations.langgraph.turn import run_turn

__all__ = ["EbbSaver", "at_most_once", "needs_approval", "output_tools", "run_turn"]
