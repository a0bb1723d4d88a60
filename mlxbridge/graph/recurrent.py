"""The nodes of MLX's recurrent layers, run step by step. Sequences are [batch, time, features]."""

import mlx.core as mx

from mlxbridge.graph.ir import Graph, Node, Value
from mlxbridge.graph.primitives import RECURRENT

_OPS_A_STEP = 16


def rnn(x: mx.array, hidden: mx.array, w_x: mx.array, w_h: mx.array, bias: mx.array, kind: str) -> mx.array:
    """`kind` is the activation: "tanh" or "relu"."""
    history = []
    for driven in _steps(mx.addmm(bias, x, w_x.T)):
        hidden = mx.addmm(driven, hidden, w_h.T)
        hidden = mx.tanh(hidden) if kind == "tanh" else mx.maximum(hidden, 0)
        history.append(hidden)
    return mx.stack(history, axis=1)


def gru(driven: mx.array, hidden: mx.array, w_h: mx.array, bias: mx.array) -> mx.array:
    """`driven` is the input's share of the gates, and `bias` belongs to the hidden state's share."""
    history = []
    for step in _steps(driven):
        x_reset, x_update, x_new = mx.split(step, 3, axis=1)
        h_reset, h_update, h_new = mx.split(hidden @ w_h.T + bias, 3, axis=1)
        reset = mx.sigmoid(x_reset + h_reset)
        update = mx.sigmoid(x_update + h_update)
        hidden = (1 - update) * mx.tanh(x_new + reset * h_new) + update * hidden
        history.append(hidden)
    return mx.stack(history, axis=1)


def lstm(
    x: mx.array, hidden: mx.array, cell: mx.array, w_x: mx.array, w_h: mx.array, bias: mx.array
) -> tuple[mx.array, mx.array]:
    """Every hidden state, and the last cell as a sequence of one."""
    history = []
    for driven in _steps(mx.addmm(bias, x, w_x.T)):
        kept, added, shown = lstm_gates(mx.addmm(driven, hidden, w_h.T))
        cell = kept * cell + added
        hidden = shown * mx.tanh(cell)
        history.append(hidden)
    return mx.stack(history, axis=1), cell[:, None]


def lstm_gates(total: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """The share of the cell that is kept, what is added to it, and the share of it that is shown."""
    i, f, g, o = mx.split(total, 4, axis=-1)
    return mx.sigmoid(f), mx.sigmoid(i) * mx.tanh(g), mx.sigmoid(o)


def _steps(sequence: mx.array) -> list[mx.array]:
    return [sequence[:, t : t + 1].squeeze(1) for t in range(sequence.shape[1])]


def weights_of(node: Node) -> tuple[Value, ...]:
    return node.inputs[3 if node.op == "LSTM" else 2 :]


def step_count(graph: Graph) -> int:
    """About how many ops one run of the graph takes, since a recurrent node stands for many."""
    return sum(_OPS_A_STEP * node.output.shape[1] if node.op in RECURRENT else 1 for node in graph.nodes)
