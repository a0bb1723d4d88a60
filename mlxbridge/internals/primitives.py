"""Names for the positional state that MLX's exporter gives each primitive."""

from collections.abc import Sequence
from typing import Any

from mlxbridge.errors import ConversionError

# In the order of each class's state() in MLX's primitives.h. "_" is dropped: a result's shape or dtype
# gives it, or it only tunes a kernel.
_FIELDS = {
    "AddMM": "alpha beta",
    "Arange": "start stop step",
    "ArgPartition": "kth axis",
    "ArgReduce": "kind axis",
    "ArgSort": "axis",
    "AsStrided": "_ strides offset",
    "AsType": "_",
    "BitwiseBinary": "kind",
    "BlockMaskedMM": "block_size",
    "Broadcast": "_",
    "BroadcastAxes": "_",
    "Cholesky": "upper",
    "Concatenate": "axis",
    "Convolution": "strides padding_lo padding_hi kernel_dilation input_dilation groups flip",
    "CustomKernel": "name source _ x y z group_x group_y group_z shape_infos row_contiguous _ _ _ options",
    "DynamicSlice": "axes _",
    "DynamicSliceUpdate": "axes",
    "Eig": "vectors",
    "Eigh": "uplo vectors",
    "Equal": "equal_nan",
    "ExpandDims": "_",
    "FFT": "axes inverse real _",
    "Flatten": "_ _",
    "Gather": "axes slice_sizes",
    "GatherAxis": "axis",
    "GatherMM": "_ _",
    "GatherQMM": "group_size bits mode transpose _ _",
    "Hadamard": "scale",
    "Inverse": "triangular upper",
    "LayerNorm": "eps",
    "Log": "base",
    "NumberOfElements": "axes inverted _",
    "Pad": "axes low high",
    "Partition": "kth axis",
    "Quantize": "group_size bits mode dequantize",
    "QuantizedMatmul": "group_size bits mode transpose",
    "RMSNorm": "eps",
    "RandomBits": "_ _",
    "Reduce": "kind axes",
    "Reshape": "_",
    "RoPE": "dims traditional base scale forward",
    "SVD": "vectors",
    "ScaledDotProductAttention": "scale causal has_sinks window_size _ _",
    "Scan": "kind axis reverse inclusive",
    "Scatter": "kind axes",
    "ScatterAxis": "kind axis",
    "SearchSorted": "right",
    "Slice": "start stop strides",
    "SliceUpdate": "kind start stop strides",
    "Softmax": "precise",
    "Sort": "axis",
    "Split": "indices axis",
    "Sqrt": "reciprocal",
    "Squeeze": "_",
    "Transpose": "axes",
    "Unflatten": "_ _",
    "View": "_",
}

_UPDATES = ("max", "min", "sum", "prod", "set")
_KINDS = {
    "ArgReduce": ("min", "max"),
    "BitwiseBinary": ("and", "or", "xor", "left_shift", "right_shift"),
    "Reduce": ("and", "or", "sum", "prod", "min", "max"),
    "Scan": ("max", "min", "sum", "prod", "logaddexp"),
    "Scatter": _UPDATES,
    "ScatterAxis": ("sum", "set"),
    "SliceUpdate": _UPDATES,
}
_ENUMS = {"base": ("2", "10", "e"), "mode": ("affine", "mxfp4", "mxfp8", "nvfp4")}


def attributes(primitive: str, state: Sequence[Any]) -> dict[str, Any]:
    """Name a primitive's state. State of an unknown layout is refused, since a dropped attribute is wrong."""
    names = _FIELDS.get(primitive, "").split()
    if len(names) != len(state):
        raise ConversionError(f"MLX's {primitive} has settings that mlxbridge does not know: {list(state)}")
    attrs = {name: frozen(value) for name, value in zip(names, state, strict=True) if name != "_"}
    if "kind" in attrs:
        attrs["kind"] = _KINDS[primitive][attrs["kind"]]
    if "mode" in attrs:
        attrs["mode"] = _ENUMS["mode"][attrs["mode"]]
    if primitive == "Log":
        attrs["base"] = _ENUMS["base"][attrs["base"]]
    return attrs


def frozen(value: Any) -> Any:
    """`value` with its lists as tuples, so that attributes can be hashed."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value
