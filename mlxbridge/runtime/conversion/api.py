"""`convert` and `convert_functions`."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mlxbridge.formats import Compression, ComputeUnits, Opening
from mlxbridge.runtime.bundle import manifest
from mlxbridge.runtime.conversion.build import Settings
from mlxbridge.runtime.conversion.compression import CALIBRATED, is_lossy, remark
from mlxbridge.runtime.conversion.flexible import surveyed
from mlxbridge.runtime.conversion.unverified import unverified
from mlxbridge.runtime.conversion.verified import LOSSY_TOLERANCE, verified
from mlxbridge.runtime.draft import Draft, check_paths
from mlxbridge.runtime.formats import FORMATS, FormatName
from mlxbridge.runtime.options import TOLERANCES, Metric, Precision, Progress, check_option
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.signature import Call, Example


def convert(
    fn: Callable[..., Any],
    /,
    *args: Any,
    precision: Precision = "float16",
    verify: bool = True,
    tolerance: float | None = None,
    examples: Sequence[Sequence[Any] | Mapping[str, Any]] = (),
    metric: Metric | None = None,
    keep_float32: Collection[str] = (),
    compression: Compression | None = None,
    metadata: Mapping[str, str] | None = None,
    format: FormatName = "coreml",
    compute_units: ComputeUnits = "auto",
    progress: Progress | None = None,
    **kwargs: Any,
) -> Program:
    """Convert a function or module to Core ML, for arguments with the shapes and dtypes of this call.

    Args:
        fn: The function or module. The arrays that it holds become weights.
        *args, **kwargs: An example call. Arrays become inputs, and Python values are fixed. Wrap an array in
            `Flexible` for sizes that vary.
        precision: "float16" puts learnt layers in float16, as the Neural Engine needs, and the rest in
            float32. "float32" puts everything in float32.
        verify: Run the written package on the examples and on probes made from them, and compare it with
            MLX. Ops that float16 spoils are moved to float32.
        tolerance: The largest error to accept, as a share of an output's size. By default 0.01 for float16,
            0.001 for float32, and 0.5 after lossy compression.
        examples: More calls that it will take, each a tuple of arguments or a dict of them by name. The
            worst decides. "palette4" and "palette6" are also calibrated on them.
        metric: `metric(got, want)` gives your own error for the program's result and MLX's. On the examples
            it is held to `tolerance` in place of the largest difference.
        keep_float32: Paths of modules to keep in float32, such as "encoder.layers.2".
        compression: "int8", "palette8", "palette6" or "palette4"; or "keep", for MLX's quantised weights at
            their own size.
        metadata: Strings to store with the program.
        format: "coreml", or "coreai" for iOS and macOS 27.
        compute_units: The hardware that Core ML may use, as in `load`.
        progress: Called with the name of each stage as it starts.

    Returns:
        A program, which is called as `fn` was and has a `report` and a `save` method.

    Raises:
        ConversionError: `fn` cannot be captured, or the program disagrees with it even in float32.

    Example:
        >>> import mlx.core as mx, mlx.nn as nn, mlxbridge
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> program = mlxbridge.convert(model, mx.random.normal((2, 8)))
        >>> program.report.ok, program.report.float16_share
        (True, 1.0)
        >>> program(mx.ones((2, 8))).shape
        (2, 4)
    """
    return convert_functions(
        {"main": Example(fn, args, kwargs, examples=examples)},
        precision=precision,
        verify=verify,
        tolerance=tolerance,
        metric=metric,
        keep_float32=keep_float32,
        compression=compression,
        metadata=metadata,
        format=format,
        compute_units=compute_units,
        progress=progress,
    )


def convert_functions(
    examples: Mapping[str, Example],
    *,
    precision: Precision = "float16",
    verify: bool = True,
    tolerance: float | None = None,
    metric: Metric | None = None,
    keep_float32: Collection[str] = (),
    compression: Compression | None = None,
    metadata: Mapping[str, str] | None = None,
    format: FormatName = "coreml",
    compute_units: ComputeUnits = "auto",
    progress: Progress | None = None,
    calibration: Example | None = None,
    part_size: int | None = None,
) -> Program:
    """Convert several functions, or sizes of one, into one package with one copy of their weights.

    Args:
        examples: An `Example` for each function, by name. The first is the package's default.
        precision, verify, tolerance, metric, keep_float32: As in `convert`.
        compression, metadata, format, compute_units, progress: Likewise.
        calibration: Calls to fit "palette4" or "palette6" to, in place of the functions' own examples. Its
            function may be another that has the same weights, and is not converted.
        part_size: The most bytes in one package. A larger program is split between modules into several,
            and is saved as a bundle.

    Returns:
        A program. A call runs the first function that its arguments fit, and `program[name]` picks one.

    Example:
        >>> import mlx.core as mx, mlxbridge
        >>> sizes = {f"size_{n}": mlxbridge.Example(mx.sum, [mx.ones(n)]) for n in (2, 5)}
        >>> mlxbridge.convert_functions(sizes)(mx.ones(5)).item()
        5.0
    """
    check_option("precision", precision, Precision)
    check_option("format", format, FormatName)
    check_option("compute_units", compute_units, ComputeUnits)
    if compression is not None:
        check_option("compression", compression, Compression)
    _check(examples, tolerance, metric, keep_float32, metadata or {})
    if not verify and (metric or (compression not in CALIBRATED and _has_more_calls(examples))):
        raise ValueError("examples and metric are for verification, which verify=False turns off")
    if calibration is not None and compression not in CALIBRATED:
        raise ValueError('calibration is for compression="palette4" or "palette6"')
    if part_size is not None and part_size < 1:
        raise ValueError(f"part_size must be a positive number of bytes, not {part_size}")
    progress = progress or (lambda stage: None)
    default = LOSSY_TOLERANCE if is_lossy(compression) else TOLERANCES[precision]
    settings = Settings(
        FORMATS[format],
        precision,
        default if tolerance is None else tolerance,
        compression,
        Opening(compute_units),
        part_size,
        calibration,
    )
    settings.format.require(compression)
    progress("Tracing")
    draft_of = partial(
        Draft, format=settings.format, is_float16=precision == "float16", keep_float32=keep_float32
    )
    calls = {name: Call(example) for name, example in examples.items()}
    surveys = {
        name: surveyed(call, draft_of, settings, progress) for name, call in calls.items() if call.is_flexible
    }
    settings = replace(settings, surveys=surveys)
    drafts = {
        name: surveys[name].draft if name in surveys else draft_of(call) for name, call in calls.items()
    }
    check_paths(drafts.values(), keep_float32)
    if verify:
        program = verified(drafts, settings, tolerance, metric, progress)
    else:
        program = unverified(drafts, settings, progress)
    remark(program, drafts, settings)
    return replace(program, metadata=dict(metadata or {}))


def _has_more_calls(examples: Mapping[str, Example]) -> bool:
    return any(len(example.examples) for example in examples.values())


def _check(
    examples: Mapping[str, Example],
    tolerance: float | None,
    metric: Metric | None,
    keep_float32: Collection[str],
    metadata: Mapping[str, str],
) -> None:
    if not examples or not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in examples):
        raise ValueError(f"functions need names of letters, digits and underscores, not {list(examples)}")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and not negative, not {tolerance}")
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function of two results, not {type(metric).__name__}")
    if isinstance(keep_float32, str) or not all(isinstance(path, str) for path in keep_float32):
        raise TypeError(
            f'keep_float32 must be a list of module paths, such as ["layers.0"], not {keep_float32!r}'
        )
    if manifest.FORMAT in metadata or not all(isinstance(x, str) for item in metadata.items() for x in item):
        raise ValueError(f"metadata must map strings to strings, and the key {manifest.FORMAT!r} is taken")
