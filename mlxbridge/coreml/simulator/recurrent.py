"""The recurrent layers that coremltools makes of PyTorch's. Inputs are [time, batch, features]."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlxbridge.coreml.simulator.elementwise import sigmoid
from mlxbridge.coreml.simulator.table import Array, op

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "scaled_tanh": np.tanh,
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


def _in_order(x: Array, direction: str) -> Array:
    """A reversed layer also gives its results in this order, unless it is half of a bidirectional one."""
    return x[::-1] if direction == "reverse" else x


@op()
def rnn(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Any = 0,
    direction: str = "forward",
    output_sequence: Any = False,
    activation: str = "tanh",
) -> tuple[Array, Array]:
    h, sequence = initial_h, _in_order(x, direction) @ weight_ih.T + bias
    for t in range(len(x)):
        h = sequence[t] = _ACTIVATIONS[activation.lower()](sequence[t] + h @ weight_hh.T)
    return sequence if output_sequence else h[None], h


def _lstm_one_way(
    x: Array,
    h: Array,
    c: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Any = 0,
    peephole: Array | None = None,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: Any = np.inf,
) -> tuple[Array, Array, Array]:
    gate, cell, out = (
        _ACTIVATIONS[name.lower()] for name in (recurrent_activation, cell_activation, activation)
    )
    peep_i, peep_f, peep_o = (0, 0, 0) if peephole is None else np.split(peephole, 3)
    driven, sequence = x @ weight_ih.T + bias, np.empty((len(x), *h.shape), np.float32)
    for t in range(len(x)):
        i, f, o, z = np.split(driven[t] + h @ weight_hh.T, 4, axis=-1)
        c = np.clip(gate(f + peep_f * c) * c + gate(i + peep_i * c) * cell(z), -clip, clip)
        h = sequence[t] = gate(o + peep_o * c) * out(c)
    return sequence, h, c


@op()
def lstm(
    x: Array,
    initial_h: Array,
    initial_c: Array,
    direction: str = "forward",
    output_sequence: Any = False,
    **rest: Any,
) -> tuple[Array, Array, Array]:
    back = {name.removesuffix("_back"): rest.pop(name) for name in list(rest) if name.endswith("_back")}
    if direction == "bidirectional":
        (h, back_h), (c, back_c) = np.split(initial_h, 2, -1), np.split(initial_c, 2, -1)
        forward = _lstm_one_way(x, h, c, **rest)
        rest |= {"bias": 0, "peephole": None} | back
        sequence, back_h, back_c = _lstm_one_way(x[::-1], back_h, back_c, **rest)
        backward = sequence[::-1], back_h, back_c
        sequence, h, c = (np.concatenate(pair, -1) for pair in zip(forward, backward, strict=True))
    else:
        sequence, h, c = _lstm_one_way(_in_order(x, direction), initial_h, initial_c, **rest)
    return sequence if output_sequence else h[None], h, c
