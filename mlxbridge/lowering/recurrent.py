"""Recurrent layers, each as one tensor op on [time, batch, features].

"rnn" and "lstm" are MIL's, and stand for their first results; "last_cell" is the third result of an "lstm".
"gru" is not MIL's, which applies its reset gate before the product and has no bias inside it. Ours takes the
input's share of the gates as `x`, and a format writes it as a loop.
"""

import mlx.core as mx

from mlxbridge.graph import Node
from mlxbridge.lowering import expr
from mlxbridge.lowering.expr import Var
from mlxbridge.lowering.table import lowers

_WHOLE_SEQUENCE = {"direction": "forward", "output_sequence": True}
# MLX's gates are input, forget, cell and output; MIL's are input, forget, output and cell.
_MIL_GATES = (0, 1, 3, 2)


@lowers("RNN")
def rnn(node: Node, x: Var, hidden: Var, w_x: Var, w_h: Var, bias: Var, kind: str) -> Var:
    inputs = {"initial_h": hidden, "weight_ih": w_x, "weight_hh": w_h, "bias": bias}
    return _swapped(_layer("rnn", _swapped(x), inputs, {**_WHOLE_SEQUENCE, "activation": kind}))


@lowers("LSTM")
def lstm(node: Node, x: Var, hidden: Var, cell: Var, *weights: Var) -> list[Var]:
    w_x, w_h, bias = map(_in_gate_order, weights)
    inputs = {"initial_h": hidden, "initial_c": cell, "weight_ih": w_x, "weight_hh": w_h, "bias": bias}
    activations = {"recurrent_activation": "sigmoid", "cell_activation": "tanh", "activation": "tanh"}
    history = _layer("lstm", _swapped(x), inputs, {**_WHOLE_SEQUENCE, **activations})
    last = Var("last_cell", cell.shape, x.dtype, {"x": history})
    return [_swapped(history), expr.reshape(last, node.outputs[1].shape)]


@lowers("GRU")
def gru(node: Node, driven: Var, hidden: Var, w_h: Var, bias: Var) -> Var:
    return _swapped(
        _layer("gru", _swapped(driven), {"initial_h": hidden, "weight_hh": w_h, "bias": bias}, {})
    )


def _layer(op: str, x: Var, inputs: dict[str, Var], params: dict[str, object]) -> Var:
    return Var(op, (x.shape[0], *inputs["initial_h"].shape), x.dtype, {"x": x, **inputs}, params)


def _swapped(sequence: Var) -> Var:
    return expr.transpose(sequence, (1, 0, 2))


def _in_gate_order(weight: Var) -> Var:
    assert isinstance(weight.data, mx.array)
    gates = mx.split(weight.data, len(_MIL_GATES))
    return expr.constant(mx.concatenate([gates[i] for i in _MIL_GATES]), weight.dtype)
