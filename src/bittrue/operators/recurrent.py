"""RNN, LSTM and GRU, whose products are planned as layers: see `planning/recurrences.py`."""

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.recurrence import RECUR
from bittrue.operators.base import Operator, Role


class Recurrence(Operator):
    names = (RECUR,)
    role = Role.RECURRENT
    kernel = "recurrent"

    def operands(self, node: Node, graph: Graph) -> list[str]:
        return []
