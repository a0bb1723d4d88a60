"""Show a saved model's plan, inputs, outputs and size, and what is expected to leave the Neural Engine."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any

from mlxbridge.cli.arguments import add_compute_units, add_package
from mlxbridge.cli.output import report
from mlxbridge.errors import MLXBridgeError
from mlxbridge.files import megabytes

Facts = dict[str, Any]


def add_arguments(parser: ArgumentParser) -> None:
    add_package(parser)
    add_compute_units(parser)


def run(options: Namespace) -> int:
    from mlxbridge.files import size_of
    from mlxbridge.runtime.bundle import reading as bundle

    functions, metadata = bundle.read(options.package, allow_kernels=True)  # nothing is run
    facts = {
        "path": str(options.package),
        "bytes": size_of(options.package),
        "metadata": metadata,
        "functions": {name: _function(function, options) for name, function in functions.items()},
    }
    report(options, facts, _lines(facts))
    return 0


def _function(function: Any, options: Namespace) -> Facts:
    return {
        "precision": function.precision,
        "kept_float32": function.kept_float32,
        "limits": {function.inputs[i].name: str(limits) for i, limits in function.limits.items()},
        "loss": function.loss,
        "inputs": _arrays(function.inputs),
        "outputs": _arrays(function.outputs),
        "segments": [_segment(segment, options) for segment in function.plan.segments],
    }


def _segment(segment: Any, options: Namespace) -> Facts:
    from mlxbridge.coreai.facts import facts_of

    if segment.backend == "coreml":
        return _native(segment, options)
    facts = (
        {"ops": Counter(segment.ops)}
        if segment.backend == "mlx"
        else facts_of(segment.package, segment.function)
    )
    return {"backend": segment.backend, "why": segment.why, **facts}


def _arrays(arrays: Any) -> list[Facts]:
    return list(map(_array, arrays))


def _array(x: Any) -> Facts:
    """`x` is a package's feature, or an array of a function's signature."""
    facts = {"name": x.name, "dtype": x.dtype and str(x.dtype).rpartition(".")[2], "shape": x.shape}
    if hasattr(x, "extents"):
        ranges = {axis: (extent.least, extent.most) for axis, extent in x.extents}
        extras = {"image": x.is_image, "ranges": ranges}
    else:
        ranges = {axis: sizes for axis, sizes in enumerate(x.ranges) if sizes[0] < sizes[1]}
        extras = {"image": x.colours, "labels": len(x.labels), "ranges": ranges}
    return facts | {key: value for key, value in extras.items() if value}


def _native(segment: Any, options: Namespace) -> Facts:
    from mlxbridge.coreml.neural_engine import estimate
    from mlxbridge.coreml.reader import read_package
    from mlxbridge.coreml.rules import violations
    from mlxbridge.files import size_of

    package, size = read_package(segment.package), size_of(segment.package)
    function = package.function(segment.function)
    return {
        "backend": "coreml",
        "why": segment.why,
        "bytes": size,
        "inputs": _arrays(function.inputs),
        "outputs": _arrays(function.outputs),
        "ops": Counter(op.type for op in function.block.walk()),
        "broken_rules": Counter(found.reason for found in violations(package, function)),
        "neural_engine_estimate": asdict(estimate(function, size)),
        **_compute_plan(package, function, options),
    }


def _compute_plan(package: Any, function: Any, options: Namespace) -> Facts:
    from mlxbridge.coreml.runner import CoreMLModel, why_absent
    from mlxbridge.formats import Opening

    plan, why = None, why_absent(function.opset)
    if not why:
        try:
            placements = CoreMLModel(package, function.name, Opening(options.compute_units)).compute_plan()
            plan = [asdict(placement) for placement in placements]
            why = None if plan else "Core ML placed none of its ops"
        except (MLXBridgeError, RuntimeError) as error:  # the rest of the report may show why
            why = str(error)
    return {"compute_plan": plan, "why_no_plan": why}


def _lines(facts: Facts) -> Iterator[str]:
    from mlxbridge.coreai.facts import lines_of
    from mlxbridge.runtime.report import RUNNERS

    yield f"{facts['path']}: {megabytes(facts['bytes'])}"
    yield from (f"  {key}: {value[:80]}" for key, value in sorted(facts["metadata"].items()))
    for name, function in facts["functions"].items():
        yield ""
        yield f"Function {name}" + (f" ({function['precision']})" if function["precision"] else "")
        # A lone package is called through Core ML's types, which may be wider than the function's.
        first, *others = function["segments"]
        interface = function if others or first["backend"] == "mlx" else first
        for side in ("inputs", "outputs"):
            yield f"  {side.capitalize()}"
            yield from _array_lines(interface[side])
        if kept := function["kept_float32"]:
            yield f"  Ops kept in float32: {len(kept)}"
        yield from (f"  In float16, {name} must have {limits}" for name, limits in function["limits"].items())
        if function["loss"] is not None:
            yield f"  Compression was measured to change its results by {function['loss']:.2g} of their peak"
        for number, segment in enumerate(function["segments"], 1):
            if segment["backend"] == "mlx":
                yield f"  Segment {number} runs in MLX: {segment['why']}"
            else:
                runner = RUNNERS[segment["backend"]]
                yield f"  Segment {number} runs in {runner} ({megabytes(segment['bytes'])})"
            if others and "inputs" in segment:
                for side in ("inputs", "outputs"):
                    yield f"    {side.capitalize()}"
                    yield from (f"  {line}" for line in _array_lines(segment[side]))
            yield f"    {sum(segment['ops'].values())} ops: {_counts(segment['ops'])}"
            if segment["backend"] == "coreml":
                yield from _device_lines(segment)
            elif segment["backend"] == "coreai":
                yield from (f"    {line}" for line in lines_of(segment))


def _array_lines(arrays: list[Facts]) -> Iterator[str]:
    for kind, run in groupby(arrays, _kind):
        names = [x["name"] for x in run]
        listed = ", ".join(names) if len(names) < 4 else f"{names[0]} to {names[-1]} ({len(names)})"
        yield f"    {listed}: {kind}"


def _kind(x: Facts) -> str:
    ranges = {axis: f"{least} to {most}" for axis, (least, most) in x.get("ranges", {}).items()}
    sizes = (
        ranges.get(axis, "?" if size is None else str(size)) for axis, size in enumerate(x["shape"] or ())
    )
    labels = f", for {x['labels']} labels" if "labels" in x else ""
    return f"{'image' if 'image' in x else x['dtype']} [{', '.join(sizes)}]{labels}"


def _device_lines(segment: Facts) -> Iterator[str]:
    yield from (f"    Risk on a device: {why} ({count})" for why, count in segment["broken_rules"].items())
    guess = segment["neural_engine_estimate"]
    work = "" if guess["share_of_work"] is None else f", {guess['share_of_work']:.1%} of the multiplications"
    yield f"    Neural Engine (an estimate, not a measurement): {guess['share_of_ops']:.1%} of the ops{work}"
    yield from (f"      Leaving, as {why}: {_counts(ops)}" for why, ops in guess["leaving"].items())
    yield from (f"      Note: {note}" for note in guess["notes"])
    if segment["why_no_plan"]:
        yield f"    There is no compute plan: {segment['why_no_plan']}"
    if plan := segment["compute_plan"]:
        yield "    Core ML's compute plan on this Mac"
        for device in sorted({op["device"] for op in plan}):
            ops = [op for op in plan if op["device"] == device]
            cost = sum(op["cost"] for op in ops)
            yield f"      {device}, {cost:.1%} of the cost: {_counts(Counter(op['type'] for op in ops))}"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in Counter(counts).most_common())
