"""Graphs of MLX functions: the IR, its passes and its interpreter. Nothing here knows of any format."""

from mlxbridge.graph.interpreter import interpret
from mlxbridge.graph.ir import Graph, Node, Value

__all__ = ["Graph", "Node", "Value", "interpret"]
