"""A GRU as a `while_loop` of gathers and scatters, which is also what coremltools makes of PyTorch's.

Its length and its batch may vary, so the ops are spelt out here and not built by `expr`.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var

# Each step may copy all the results so far, so a longer sequence gets several loops.
_LONGEST_LOOP = 1024


class Subgraph(NamedTuple):
    arguments: list[Var]
    results: list[Var]


class Loop(NamedTuple):
    """It carries values from `initial` through `body` while `condition` holds. The first is its result."""

    initial: list[Var]
    condition: Subgraph
    body: Subgraph


def in_pieces(gru: Var) -> Var | None:
    """The same from shorter GRUs, if it is long and its sizes are fixed."""
    if None in gru.shape or gru.shape[0] <= _LONGEST_LOOP:
        return None
    hidden, parts = gru.inputs["initial_h"], []
    for start in range(0, gru.shape[0], _LONGEST_LOOP):
        count = min(_LONGEST_LOOP, gru.shape[0] - start)
        inputs = {**gru.inputs, "x": expr.take_range(gru.x, 0, start, count), "initial_h": hidden}
        parts.append(replace(gru, shape=(count, *gru.shape[1:]), inputs=inputs))
        hidden = expr.reshape(expr.take_range(parts[-1], 0, count - 1, 1), gru.shape[1:])
    return expr.concat(parts, 0)


def gru_loop(gru: Var) -> Loop:
    inputs: dict[str, Any] = gru.inputs
    length, batch, size = gru.shape
    first = Var("reshape", (1, batch, size), gru.dtype, {"x": inputs["initial_h"]}, {"shape": (1, -1, size)})
    # Every row of the history is overwritten, so it can start as anything of its shape.
    initial = [_thirds(gru.x)[0], first, expr.constant([0], "int32")]
    tested, carried = ([Var("input", x.shape, x.dtype) for x in initial] for _ in range(2))
    history, hidden, step = carried

    at_step = {"axis": 0, "validate_indices": False}
    gates = 1, batch, 3 * size
    row = Var("gather", gates, gru.dtype, {"x": gru.x, "indices": step}, {**at_step, "batch_dims": 0})
    layer: dict[str, Any] = {"x": hidden, "weight": inputs["weight_hh"], "bias": inputs["bias"]}
    hidden = _next_hidden(row, Var("linear", gates, gru.dtype, layer), hidden)
    writing: dict[str, Any] = {"data": history, "indices": step, "updates": hidden}
    history = Var("scatter", gru.shape, gru.dtype, writing, {**at_step, "mode": "update"})

    end = length or expr.take_range(Var("shape", (3,), "int32", {"x": gru.x}), 0, 0, 1)
    return Loop(initial, Subgraph(tested, [tested[-1] < end]), Subgraph(carried, [history, hidden, step + 1]))


def _next_hidden(from_input: Var, from_hidden: Var, hidden: Var) -> Var:
    def op(name: str, *operands: Var) -> Var:
        return Var(name, hidden.shape, hidden.dtype, dict(zip("xy", operands, strict=False)))

    x_reset, x_update, x_new = _thirds(from_input)
    h_reset, h_update, h_new = _thirds(from_hidden)
    reset = op("sigmoid", op("add", x_reset, h_reset))
    update = op("sigmoid", op("add", x_update, h_update))
    new = op("tanh", op("add", x_new, op("mul", reset, h_new)))
    taken = op("sub", expr.constant(1, hidden.dtype), update)
    return op("add", op("mul", taken, new), op("mul", update, hidden))


def _thirds(x: Var) -> list[Var]:
    size = x.shape[2] // 3
    whole = {"stride": (1, 1, 1), "end_mask": (True, True, False)}
    ranges = ({"begin": (0, 0, i * size), "end": (0, 0, (i + 1) * size)} for i in range(3))
    return [Var("slice_by_index", (*x.shape[:2], size), x.dtype, {"x": x}, {**r, **whole}) for r in ranges]
