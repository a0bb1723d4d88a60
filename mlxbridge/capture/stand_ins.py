"""Stand-ins for the MLX functions that would trace differently on another device, or not export at all.

Each is called with the trace, the real function and its arguments.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxbridge.arrays import HALVES, alias, as_list
from mlxbridge.capture import recurrent
from mlxbridge.capture.custom import CustomFunctions
from mlxbridge.capture.draws import SAMPLERS, caller, uses_global_state
from mlxbridge.capture.opaque import opaque
from mlxbridge.capture.recorder import Recorder
from mlxbridge.graph.primitives import HOST_FUNCTIONS
from mlxbridge.internals.wrappers import TRANSFORMED, Callee, held_by, is_transparent
from mlxbridge.scans import Along, scan


@dataclass
class Trace:
    recorder: Recorder
    custom: CustomFunctions
    # By id, with the function itself so that the id is not reused.
    transparent: dict[int, tuple[Callee, bool]] = field(default_factory=dict)


def _on_cpu(trace: Trace, real: Callee, /, *args: Any, **kwargs: Any) -> Any:
    """The CPU decomposes what a GPU keeps fused."""
    kwargs.pop("force_fused", None)
    return real(*args, **{**kwargs, "stream": mx.cpu})


def _rope(trace: Trace, real: Callee, /, a: mx.array, *args: Any, **kwargs: Any) -> mx.array:
    """The CPU would round the tables of sines to the input's dtype, which a GPU does not."""
    wide = a.astype(mx.float32) if a.dtype in HALVES else a
    return _on_cpu(trace, real, wide, *args, **kwargs).astype(a.dtype)


def _rms_norm(trace: Trace, real: Callee, /, x: Any, weight: Any, eps: float, **_: Any) -> mx.array:
    y = real(x, weight, eps, stream=mx.cpu)
    trace.recorder.region("RMSNorm", [a.astype(y.dtype) for a in (x, weight) if a is not None], y, eps=eps)
    return y


def _layer_norm(
    trace: Trace, real: Callee, /, x: Any, weight: Any, bias: Any, eps: float, **_: Any
) -> mx.array:
    y = real(x, weight, bias, eps, stream=mx.cpu)
    weight = mx.ones(x.shape[-1]) if weight is None else weight
    bias = mx.zeros(x.shape[-1]) if bias is None else bias
    trace.recorder.region("LayerNorm", [a.astype(y.dtype) for a in (x, weight, bias)], y, eps=eps)
    return y


def _dequantize(
    trace: Trace,
    real: Callee,
    /,
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    **options: Any,
) -> mx.array:
    y = _on_cpu(trace, real, w, scales, biases, group_size, bits, mode, **options)
    if options.get("global_scale") is None:
        # The other modes decompose into 8-bit floats, which MLX does not export.
        y = y if mode == "affine" else opaque([w, scales], [y])[0]
        width = y.shape[-1]
        layout = {"group_size": width // scales.shape[-1], "bits": 32 * w.shape[-1] // width, "mode": mode}
        trace.recorder.region("Dequantize", [w, scales, biases], y, **layout)
    return y


def _host(name: str, trace: Trace, real: Callee, /, *args: Any, **kwargs: Any) -> Any:
    if _exports(name, *args, **kwargs):
        return real(*args, **kwargs)
    results = real(*args, **kwargs)
    kwargs.pop("stream", None)
    given = dict[int | str, Any]([*enumerate(args), *kwargs.items()])
    arrays = {key: x for key, x in given.items() if isinstance(x, mx.array)}
    outputs = opaque(list(arrays.values()), as_list(results))
    # A dtype argument only ever sets the result's dtype, which the interpreter restores.
    settings = tuple((key, x) for key, x in given.items() if not isinstance(x, mx.array | mx.Dtype))
    trace.recorder.region("Host", arrays, outputs, name=name, operands=tuple(arrays), settings=settings)
    return outputs[0] if isinstance(results, mx.array) else type(results)(outputs)


def _exports(name: str, /, *args: Any, **kwargs: Any) -> bool:
    """Determinants up to 3 x 3 are plain arithmetic, and affine quantisation uses no 8-bit floats."""
    if name == "quantize":
        return bool(kwargs.get("mode", args[3] if len(args) > 3 else "affine") == "affine")
    return name.endswith("det") and bool(args) and args[0].shape[-1] <= 3


def _invert(trace: Trace, real: Callee, /, x: Any, **kwargs: Any) -> mx.array:
    if not isinstance(x, mx.array) or not mx.issubdtype(x.dtype, mx.integer):
        return real(x, **kwargs)
    return x ^ mx.array(-1).astype(x.dtype)


def _logcumsumexp(
    trace: Trace, real: Callee, /, x: mx.array, axis: int | None = None, **options: Any
) -> mx.array:
    """MLX exports every scan but this one. The doubling form is what mx.grad and mx.vmap get to see."""
    y = real(x, axis, **options)
    if not y.size:
        return mx.zeros(y.shape, y.dtype)
    x, axis = x.astype(y.dtype).reshape(y.shape), (axis or 0) % y.ndim
    reverse, inclusive = options.get("reverse", False), options.get("inclusive", True)
    order = slice(None, None, -1 if reverse else 1)
    y = mx.moveaxis(x, axis, 0)[order]
    y = scan(lambda earlier, later, _: mx.logaddexp(later, earlier), y, Along(0))
    if not inclusive:
        y = mx.concatenate([mx.full(y[:1].shape, -mx.inf, y.dtype), y[:-1]])
    y = mx.moveaxis(y[order], 0, axis)
    if x.shape[axis] > 1:
        trace.recorder.region("Scan", x, y, kind="logaddexp", axis=axis, reverse=reverse, inclusive=inclusive)
    return y


def _random(name: str, trace: Trace, real: Callee, /, *args: Any, **kwargs: Any) -> Any:
    """Notes the line, for the error that follows the trace."""
    if name == "seed" or uses_global_state(name, args, kwargs):
        path = trace.recorder.scope.path
        trace.recorder.draws.append(f"{caller()}, in {path}" if path else caller())
    return real(*args, **kwargs)


def _transformed(trace: Trace, real: Callee, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Look through mx.compile and mx.checkpoint, which change no value but leave primitives of their own."""
    if id(wrapper) not in trace.transparent:
        trace.transparent[id(wrapper)] = wrapper, is_transparent(wrapper)
    if trace.transparent[id(wrapper)][1]:
        return held_by(wrapper)[-1](*args, **kwargs)
    with trace.recorder.within("", (args, kwargs), is_transform=True) as results:
        results.append(real(wrapper, *args, **kwargs))
    return results[0]


def _recorded(stand_in: Callee, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
    return stand_in(trace.recorder, *args, **kwargs)


STAND_INS: list[tuple[Any, str, Callee]] = [
    (mx.fast, "rms_norm", _rms_norm),
    (mx.fast, "layer_norm", _layer_norm),
    (mx.fast, "rope", _rope),
    (mx.fast, "scaled_dot_product_attention", _on_cpu),
    (mx.fast, "cross_entropy", _on_cpu),
    (mx.fast, "gated_delta_update", _on_cpu),
    (mx, "dequantize", _dequantize),
    (mx, "contiguous", lambda trace, real, x, *_, **__: alias(x)),
    (mx, "logcumsumexp", _logcumsumexp),
    (mx.array, "logcumsumexp", _logcumsumexp),
    (mx, "bitwise_invert", _invert),
    (mx.array, "__invert__", _invert),
    (nn.GRU, "__call__", partial(_recorded, recurrent.gru)),
    (nn.LSTM, "__call__", partial(_recorded, recurrent.lstm)),
    (nn.RNN, "__call__", partial(_recorded, recurrent.rnn)),
    # Libraries ask these before they choose a kernel over their plain form, which is the one that converts.
    (mx.metal, "is_available", lambda trace, real: False),
    (mx.cuda, "is_available", lambda trace, real: False),
    (mx, "default_device", lambda trace, real: mx.Device(mx.cpu)),
    (mx, "set_default_device", lambda trace, real, device: None),
    *((mx.random, name, partial(_random, name)) for name in (*SAMPLERS, "seed")),
    (mx.custom_function, "__call__", lambda trace, /, *args, **kwargs: trace.custom.call(*args, **kwargs)),
    (TRANSFORMED, "__call__", _transformed),
    *((owner, name, partial(_host, name)) for name, owner in HOST_FUNCTIONS.items()),
]
