"""Stand-ins for MLX's recurrent layers, whose Python loops would leave some twenty ops for every step.

Each declares its result to be one node. Two steps of the real layer give MLX's errors, dtype and batch; its
whole loop is run only if a transform turns out to need it. A single step, or a layer whose arrays are not
laid out as MLX makes them, is left as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxbridge.arrays import FLOATS, as_list
from mlxbridge.capture.opaque import opaque
from mlxbridge.capture.recorder import Recorder
from mlxbridge.graph.recurrent import lstm_gates
from mlxbridge.internals.tracers import has_values
from mlxbridge.internals.wrappers import Callee
from mlxbridge.scans import Along, scan

# Above this length the cells' scan goes in pairs, which keeps its work linear.
_LONG = 64


def rnn(recorder: Recorder, real: Callee, layer: nn.RNN, x: mx.array, hidden: Any = None) -> mx.array:
    is_tanh = layer.nonlinearity in (nn.tanh, mx.tanh) or type(layer.nonlinearity) is nn.Tanh
    is_relu = layer.nonlinearity is nn.relu or type(layer.nonlinearity) is nn.ReLU
    y = _result_like(real, layer, x, hidden) if is_tanh or is_relu else None
    if y is None or not (weights := _weights(x, y, 1, layer.Wxh, layer.Whh, layer.bias)):
        return real(layer, x, hidden)
    with recorder.resumed() as results:
        operands = _sequences(x, y), _initial(hidden, y), *weights
        kind = "tanh" if is_tanh else "relu"
        results += _declared(recorder, "RNN", operands, [y], lambda: [real(layer, x, hidden)], kind=kind)
    return results[0]


def gru(recorder: Recorder, real: Callee, layer: nn.GRU, x: mx.array, hidden: Any = None) -> mx.array:
    size = layer.hidden_size
    y = _result_like(real, layer, x, hidden) if layer.bhn is None or layer.bhn.shape == (size,) else None
    if y is None or not (weights := _weights(x, y, 3, layer.Wx, layer.Wh, layer.b)):
        return real(layer, x, hidden)
    w_x, w_h, bias = weights
    with recorder.resumed() as results:
        driven = _sequences(mx.addmm(bias, x, w_x.T), y)
        inner_bias = mx.zeros(3 * size, y.dtype) if layer.bhn is None else mx.pad(layer.bhn, (2 * size, 0))
        operands = driven, _initial(hidden, y), w_h, inner_bias
        results += _declared(recorder, "GRU", operands, [y], lambda: [real(layer, x, hidden)])
    return results[0]


def lstm(
    recorder: Recorder, real: Callee, layer: nn.LSTM, x: mx.array, hidden: Any = None, cell: Any = None
) -> tuple[mx.array, mx.array]:
    """The node has only the last cell, which is all that most callers read and all that Core ML gives."""
    y = _result_like(real, layer, x, hidden, cell)
    if y is None or not (weights := _weights(x, y, 4, layer.Wx, layer.Wh, layer.bias)):
        return real(layer, x, hidden, cell)

    def loop() -> list[mx.array]:
        history, cells = real(layer, x, hidden, cell)
        return [history, cells[..., -1:, :]]

    with recorder.resumed() as results:
        operands = _sequences(x, y), _initial(hidden, y), _initial(cell, y), *weights
        results += _declared(recorder, "LSTM", operands, [y, y[..., -1:, :]], loop)
    history, last = results
    with recorder.resumed(float32=True) as earlier:
        cells = _earlier_cells(_sequences(history, y), *operands)
        earlier.append(cells.reshape(*y.shape[:-2], -1, y.shape[-1]))
    return history, mx.concatenate([*earlier, last], axis=-2)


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


def _result_like(real: Callee, layer: nn.Module, x: Any, *states: Any) -> mx.array | None:
    """Zeros like the hidden states, if this is MLX's own layer on a sequence."""
    is_mlx_own = getattr(real, "__globals__", None) is vars(nn.layers.recurrent)
    if not is_mlx_own or not isinstance(x, mx.array) or x.ndim < 2 or x.shape[-2] < 2 or not x.size:
        return None
    start = as_list(real(layer, x[..., :2, :], *states))[0]
    return mx.zeros((*start.shape[:-2], x.shape[-2], start.shape[-1]), start.dtype) if start.size else None


def _weights(
    x: mx.array, y: mx.array, gates: int, w_x: mx.array, w_h: mx.array, bias: mx.array | None
) -> list[mx.array]:
    """With zeros for a missing bias; or none, unless one node can stand for the layer."""
    size = y.shape[-1]
    rows = gates * size
    bias = mx.zeros(rows, w_x.dtype) if bias is None else bias
    is_laid_out = (w_x.shape, w_h.shape, bias.shape) == ((rows, x.shape[-1]), (rows, size), (rows,))
    has_one_dtype = y.dtype in FLOATS and mx.result_type(x, w_x, bias) == y.dtype
    return [w_x, w_h, bias] if is_laid_out and has_one_dtype else []


def _sequences(x: mx.array, y: mx.array) -> mx.array:
    """`x` with the batch of `y`, in one axis, and its dtype."""
    x = mx.broadcast_to(x.astype(y.dtype), (*y.shape[:-2], *x.shape[-2:]))
    return x.reshape(-1, *x.shape[-2:])


def _initial(state: mx.array | None, y: mx.array) -> mx.array:
    state = mx.zeros(()) if state is None else state
    return mx.broadcast_to(state.astype(y.dtype), (*y.shape[:-2], y.shape[-1])).reshape(-1, y.shape[-1])


def _declared(
    recorder: Recorder,
    op: str,
    operands: Sequence[mx.array],
    like: list[mx.array],
    loop: Callable[[], list[mx.array]],
    **attrs: Any,
) -> list[mx.array]:
    """What `loop` gives, as the results of one new primitive, which the region then replaces."""
    y = like[0]
    # The function may evaluate, or keep, a result that does not depend on its inputs.
    if recorder.may_skip_loops and not has_values(*operands):
        recorder.skipped_loop = True
        outputs = opaque(list(operands), [_sequences(x, y) for x in like])
    else:
        joined = mx.concatenate([_sequences(x, y) for x in loop()], axis=1)
        outputs = list(mx.split(joined, [y.shape[-2]], axis=1)) if len(like) > 1 else [joined * 1]
    recorder.region(op, operands, outputs, **attrs)
    return [x.reshape(other.shape) for x, other in zip(outputs, like, strict=True)]
