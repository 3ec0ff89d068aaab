"""Deciding, as plain data, what is quantized and how."""

from bittrue.planning.options import Options
from bittrue.planning.plan import Kind, Plan, Step
from bittrue.planning.planner import make_plan

__all__ = ["Kind", "Options", "Plan", "Step", "make_plan"]
