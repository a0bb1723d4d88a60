"""First-use checks that what capture reads out of MLX still means what it is taken to mean."""

import operator
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxbridge.arrays import as_list
from mlxbridge.capture.tracing import capture
from mlxbridge.internals.checks import assumption
from mlxbridge.msl import metal_kernel

_UPDATERS = {"max": "maximum", "min": "minimum", "sum": "add", "prod": "multiply"}


def _calls(x: mx.array, i: mx.array) -> list[tuple[str, dict[str, Any], Any]]:
    """A primitive, attributes that it must show, and a result that ends in it. Both arrays are [4, 32]."""
    reductions: dict[str, Callable[..., mx.array]] = {
        "sum": mx.sum,
        "prod": mx.prod,
        "min": mx.min,
        "max": mx.max,
    }
    bitwise = {
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "left_shift": operator.lshift,
        "right_shift": operator.rshift,
    }
    scan = {"axis": 1, "reverse": True, "inclusive": False}
    convolution = {
        "strides": (2,),
        "padding_lo": (3,),
        "padding_hi": (4,),
        "kernel_dilation": (5,),
        "input_dilation": (6,),
        "flip": True,
    }
    rows = i[0, :4]
    return [
        *(("Reduce", {"kind": kind, "axes": (1,)}, f(x, 1)) for kind, f in reductions.items()),
        ("Reduce", {"kind": "and"}, (x > 0).all()),
        ("Reduce", {"kind": "or"}, (x > 0).any()),
        *(("Scan", {"kind": kind, **scan}, getattr(mx, f"cum{kind}")(x, **scan)) for kind in reductions),
        ("ArgReduce", {"kind": "min", "axis": 1}, x.argmin(1)),
        ("ArgReduce", {"kind": "max", "axis": 0}, x.argmax(0)),
        *(("BitwiseBinary", {"kind": kind}, f(i, i)) for kind, f in bitwise.items()),
        *(("Scatter", {"kind": kind}, getattr(x.at[rows], name)(x)) for kind, name in _UPDATERS.items()),
        *(
            ("SliceUpdate", {"kind": kind}, getattr(x.at[1:], name)(x[:3]))
            for kind, name in _UPDATERS.items()
        ),
        ("ScatterAxis", {"kind": "set"}, mx.put_along_axis(x, i, x, 1)),
        *(("Log", {"base": base}, f(x)) for base, f in (("2", mx.log2), ("10", mx.log10), ("e", mx.log))),
        ("Slice", {"start": (1, 2), "stop": (4, 9), "strides": (1, 3)}, x[1:, 2:9:3]),
        ("Pad", {"low": (1, 1), "high": (2, 2)}, mx.pad(x, (1, 2))),
        ("FFT", {"inverse": False, "real": True}, mx.fft.rfft(x)),
        ("AddMM", {"alpha": 2, "beta": 3}, mx.addmm(x[:, :4], x, x.T, 2, 3)),
        ("ArgPartition", {"kth": 2, "axis": 1}, mx.argpartition(x, 2, 1)),
        ("Convolution", convolution, mx.conv_general(x[None], x[None], 2, ([3], [4]), 5, 6, flip=True)),
        *(
            (
                "QuantizedMatmul",
                {"group_size": size, "bits": bits, "mode": mode},
                _quantised(x, size, bits, mode),
            )
            for mode, size, bits in (("affine", 32, 2), ("mxfp4", 32, 4), ("mxfp8", 32, 8), ("nvfp4", 16, 4))
        ),
    ]


def _quantised(x: mx.array, group_size: int, bits: int, mode: str) -> mx.array:
    scales = mx.zeros((1, 32 // group_size), mx.float32 if mode == "affine" else mx.uint8)
    biases = scales if mode == "affine" else None
    return mx.quantized_matmul(
        x, mx.zeros((1, bits), mx.uint32), scales, biases, True, group_size, bits, mode
    )


@assumption("the order of a primitive's settings, or the numbers of its variants")
def check_attributes() -> bool:
    expected: list[tuple[str, dict[str, Any], Any]] = []

    def run(x: mx.array, i: mx.array) -> list[mx.array]:
        expected[:] = _calls(x, i)
        return [as_list(result)[0] for _, _, result in expected]

    graph = capture(run, [mx.zeros((4, 32)), mx.zeros((4, 32), mx.int32)])
    producers = graph.producers()
    for (op, attrs, _), value in zip(expected, graph.outputs, strict=True):
        node = producers[value]
        while node.op != op:
            node = producers[node.inputs[0]]
        if not attrs.items() <= node.attrs.items():
            raise ValueError(f"{op} shows {node.attrs} for {attrs}")
    return True


@assumption("the text that it generates for a custom kernel, or the layout of an .mlxfn file")
def check_kernel_calls() -> bool:
    definition: dict[str, Any] = {
        "name": "probe",
        "input_names": ("x",),
        "output_names": ("y",),
        "source": "y[0] = x[0];",
        "header": "// header\n",
        "ensure_row_contiguous": False,
    }
    launch: dict[str, Any] = {
        "grid": (2, 3, 4),
        "threadgroup": (1, 3, 2),
        "template": (("N", 5),),
        "init_value": 7.0,
    }
    kernel = metal_kernel(**definition, compile_options={"math_mode": "fast"})

    def run(x: mx.array) -> list[mx.array]:
        return kernel(inputs=[x], output_shapes=[(1,)], output_dtypes=[x.dtype], **launch)

    (node,) = capture(run, [mx.zeros(1)]).nodes
    return node.attrs == {**definition, **launch, "atomic_outputs": False, "math_mode": "fast"}
