"""The graph that every format is read into and every pass works on."""

from stretto.graph.core import Graph, Guard, Node, Value
from stretto.graph.dims import Dim, Expr, Shape
from stretto.graph.formula import Formula, Term
from stretto.graph.indexing import IndexedGraph
from stretto.graph.view import View

__all__ = ["Dim", "Expr", "Formula", "Graph", "Guard", "IndexedGraph", "Node", "Shape", "Term", "Value", "View"]
