"""Stand-ins for MLX's recurrent layers, whose Python loops would leave some twenty ops for every step.

Each runs the real layer, so that MLX's transforms and its errors are as ever, and declares the result to be
one node. A single step, or a layer whose arrays are not laid out as MLX makes them, is left as it is.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxbridge.arrays import FLOATS
from mlxbridge.capture.recorder import Recorder
from mlxbridge.graph.recurrent import lstm_gates
from mlxbridge.internals.wrappers import Callee
from mlxbridge.scans import Along, scan

# Above this length the cells' scan goes in pairs, which keeps its work linear.
_LONG = 64


def rnn(recorder: Recorder, real: Callee, layer: nn.RNN, x: mx.array, hidden: Any = None) -> mx.array:
    y = real(layer, x, hidden)
    is_tanh = layer.nonlinearity in (nn.tanh, mx.tanh) or type(layer.nonlinearity) is nn.Tanh
    is_relu = layer.nonlinearity is nn.relu or type(layer.nonlinearity) is nn.ReLU
    weights = _weights(real, x, y, 1, layer.Wxh, layer.Whh, layer.bias)
    if weights is None or not (is_tanh or is_relu):
        return y
    with recorder.resumed() as results:
        operands = _sequences(x, y), _initial(hidden, y), *weights
        results.append(_declared(recorder, "RNN", operands, y, kind="tanh" if is_tanh else "relu"))
    return results[0]


def gru(recorder: Recorder, real: Callee, layer: nn.GRU, x: mx.array, hidden: Any = None) -> mx.array:
    y = real(layer, x, hidden)
    weights = _weights(real, x, y, 3, layer.Wx, layer.Wh, layer.b)
    size = y.shape[-1]
    new_bias = mx.zeros(size, y.dtype) if layer.bhn is None else layer.bhn
    if weights is None or new_bias.shape != (size,):
        return y
    w_x, w_h, bias = weights
    with recorder.resumed() as results:
        driven = _sequences(mx.addmm(bias, x, w_x.T), y)
        operands = driven, _initial(hidden, y), w_h, mx.pad(new_bias, (2 * size, 0))
        results.append(_declared(recorder, "GRU", operands, y))
    return results[0]


def lstm(
    recorder: Recorder, real: Callee, layer: nn.LSTM, x: mx.array, hidden: Any = None, cell: Any = None
) -> tuple[mx.array, mx.array]:
    """The node has only the last cell, which is all that most callers read and all that Core ML gives."""
    y, cells = real(layer, x, hidden, cell)
    weights = _weights(real, x, y, 4, layer.Wx, layer.Wh, layer.bias)
    if weights is None:
        return y, cells
    size = y.shape[-1]
    with recorder.resumed() as results:
        operands = _sequences(x, y), _initial(hidden, y), _initial(cell, y), *weights
        # A split is the simplest primitive that makes both results.
        joined = _sequences(mx.concatenate([y, cells[..., -1:, :]], axis=-2), y)
        history, last = mx.split(joined, [y.shape[-2]], axis=1)
        recorder.region("LSTM", operands, (history, last))
        results += history.reshape(y.shape), last.reshape(*y.shape[:-2], 1, size)
    with recorder.resumed(float32=True) as earlier:
        earlier.append(_earlier_cells(history, *operands).reshape(*y.shape[:-2], -1, size))
    return results[0], mx.concatenate([earlier[0], results[1]], axis=-2)


def _earlier_cells(
    history: mx.array,
    x: mx.array,
    hidden: mx.array,
    cell: mx.array,
    w_x: mx.array,
    w_h: mx.array,
    bias: mx.array,
) -> mx.array:
    """Given the hidden states, all gates follow at once, and the cells are a linear recurrence."""

    def combine(earlier: Any, later: Any, _: int) -> tuple[mx.array, mx.array]:
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    previous = mx.concatenate([hidden[:, None], history[:, :-2]], axis=1)
    total = mx.addmm(bias, x[:, :-1], w_x.T) + previous @ w_h.T
    kept, added, _ = lstm_gates(total.astype(mx.float32))
    kept, added = scan(combine, (kept, added), Along(1), in_pairs_above=_LONG)
    return (kept * cell[:, None] + added).astype(history.dtype)


def _weights(
    real: Any, x: mx.array, y: mx.array, gates: int, w_x: mx.array, w_h: mx.array, bias: mx.array | None
) -> tuple[mx.array, mx.array, mx.array] | None:
    """With zeros for a missing bias, if one node can stand for the call that gave `y`."""
    size = y.shape[-1]
    rows = gates * size
    bias = mx.zeros(rows, w_x.dtype) if bias is None else bias
    is_mlx_own = getattr(real, "__globals__", None) is vars(nn.layers.recurrent)
    is_laid_out = (w_x.shape, w_h.shape, bias.shape) == ((rows, x.shape[-1]), (rows, size), (rows,))
    has_one_dtype = y.dtype in FLOATS and mx.result_type(x, w_x, bias) == y.dtype
    is_sequence = y.shape[-2] > 1 and x.size > 0 and y.size > 0
    return (w_x, w_h, bias) if is_mlx_own and is_laid_out and has_one_dtype and is_sequence else None


def _sequences(x: mx.array, y: mx.array) -> mx.array:
    """`x` with the batch of `y`, in one axis, and its dtype."""
    x = mx.broadcast_to(x.astype(y.dtype), (*y.shape[:-2], *x.shape[-2:]))
    return x.reshape(-1, *x.shape[-2:])


def _initial(state: mx.array | None, y: mx.array) -> mx.array:
    state = mx.zeros(()) if state is None else state
    return mx.broadcast_to(state.astype(y.dtype), (*y.shape[:-2], y.shape[-1])).reshape(-1, y.shape[-1])


def _declared(recorder: Recorder, op: str, operands: Any, y: mx.array, **attrs: Any) -> mx.array:
    # A node of its own, made after the operands, for the region to replace.
    history = _sequences(y, y) * 1
    recorder.region(op, operands, history, **attrs)
    return history.reshape(y.shape)
