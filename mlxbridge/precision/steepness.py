"""Finds the functions, such as tanh and softmax, that care for their operand's absolute error.

Float16's error is relative. Once such an operand is large, most of its elements land where the function is
flat, and the few near zero come out wrong. A run may meet none of those few, so the size itself is watched.
"""

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import on_host
from mlxbridge.graph import Node, Value
from mlxbridge.graph.primitives import RECURRENT
from mlxbridge.precision.flow import Flow
from mlxbridge.precision.masks import MASKED

# Float16 leaves an operand of this RMS off by about 0.02, and the result by a hundredth of its range.
STEEP_SIZE = 32.0

_STEEP = frozenset({"Cos", "Erf", "Sigmoid", "Sin", "Softmax", "Tanh", *RECURRENT})
# The steps from an activation's operand to its gate, or from there to the product.
_GATE_STEPS = 5


def steep_nodes(flow: Flow) -> list[Node]:
    return [n for n in flow.graph.nodes if n.op in _STEEP and n.output.is_float and not _is_own_gate(flow, n)]


def operand_size(x: mx.array) -> float:
    """The RMS of the entries that are not masked."""
    host = on_host(x)
    heard = host[(host > MASKED / 2) & np.isfinite(host)]
    return float(np.sqrt(np.mean(np.square(heard, dtype=np.float64)))) if heard.size else 0.0


def _is_own_gate(flow: Flow, node: Node) -> bool:
    """As in GELU and SiLU, where the operand itself sets the size of the result."""
    sources = set(flow.variables(node))
    later = {node}
    for _ in range(_GATE_STEPS):
        makers = [flow.producers[x] for x in sources if x in flow.producers]
        sources.update(x for maker in makers if _is_scalar_step(maker) for x in flow.variables(maker))
    for _ in range(_GATE_STEPS):
        later = {reader for step in later for reader in flow.readers(step)}
        if any(step.op == "Multiply" and _reads(flow, step, sources) for step in later):
            return True
        later = {step for step in later if len(flow.variables(step)) == 1 and _is_scalar_step(step)}
    return False


def _is_scalar_step(node: Node) -> bool:
    return node.op in ("Add", "AsType", "Divide", "LogAddExp", "Multiply", "Power", "Subtract")


def _reads(flow: Flow, node: Node, sources: set[Value]) -> bool:
    """Directly, or times a constant."""
    scaled = (x for maker in flow.makers(node) if maker.op == "Multiply" for x in flow.variables(maker))
    return not sources.isdisjoint([*node.inputs, *scaled])
