"""A GRU as a `while_loop` of gathers and scatters, which is also what coremltools makes of PyTorch's."""

from typing import Any, NamedTuple

from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var

_FIRST_AXIS = {"axis": 0, "batch_dims": 0, "validate_indices": False}


class Block(NamedTuple):
    arguments: list[Var]
    results: list[Var]


class Loop(NamedTuple):
    """It carries values from `initial` through `body` while `condition` holds. The first is its result."""

    initial: list[Var]
    condition: Block
    body: Block


def gru_loop(gru: Var) -> Loop:
    inputs: dict[str, Any] = gru.inputs
    size = gru.shape[-1]
    # Every row of the history is overwritten, so it can start as anything of its shape.
    initial = [expr.take_range(gru.x, 2, 0, size), inputs["initial_h"], expr.constant([0], "int32")]
    tested, carried = ([Var("input", x.shape, x.dtype) for x in initial] for _ in range(2))
    history, hidden, step = carried

    def gates(total: Var) -> list[Var]:
        return [expr.take_range(total, 1, start, size) for start in range(0, 3 * size, size)]

    row = Var("gather", (1, *gru.x.shape[1:]), gru.dtype, {"x": gru.x, "indices": step}, _FIRST_AXIS)
    x_reset, x_update, x_new = gates(expr.reshape(row, row.shape[1:]))
    h_reset, h_update, h_new = gates(expr.linear(hidden, inputs["weight_hh"], inputs["bias"]))
    reset = expr.apply("sigmoid", x_reset + h_reset)
    update = expr.apply("sigmoid", x_update + h_update)
    hidden = (1 - update) * expr.apply("tanh", x_new + reset * h_new) + update * hidden
    history = expr.scatter(history, step, expr.aligned(hidden, 3), 0, "update")
    return Loop(
        initial, Block(tested, [tested[-1] < gru.shape[0]]), Block(carried, [history, hidden, step + 1])
    )
