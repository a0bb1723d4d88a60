"""Turns a function of arrays into a graph, the same on every device."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import mlx.core as mx

from mlxbridge import op
from mlxbridge.arrays import alias, as_list, evaluate
from mlxbridge.capture.custom import CustomFunctions, Mode, NeedsMode
from mlxbridge.capture.draws import innermost_place
from mlxbridge.capture.intercept import intercepting, reaching_everywhere
from mlxbridge.capture.modules import ModuleWatcher, differs
from mlxbridge.capture.opaque import OPAQUE
from mlxbridge.capture.recorder import Recorder
from mlxbridge.errors import ConversionError
from mlxbridge.graph.ir import Graph, Node, Value
from mlxbridge.internals.export import NotExportable, describe, same_arrays, with_placeholders
from mlxbridge.internals.kernel_calls import call_of, init_values

FlatFunction = Callable[..., mx.array | Sequence[mx.array]]


class NotStatic(ConversionError):
    """The function is not a fixed map from inputs to outputs, so no graph can stand for it."""


class _StateChanged(NotStatic):
    pass


class _DrawsUnseen(NotStatic):
    pass


def capture(fn: FlatFunction, inputs: Sequence[mx.array]) -> Graph:
    """The graph of `fn` for arrays shaped as `inputs`, primitive by primitive."""
    try:
        return _capture_with_rules(fn, inputs)
    except _StateChanged:
        # Some modules settle on their first call, by clipping a weight or extending a table.
        return _capture_with_rules(fn, inputs)
    except _DrawsUnseen:
        # The sampler was imported by name. This fails too, but with the line.
        with reaching_everywhere():
            return _capture_with_rules(fn, inputs)
    except NotExportable:
        # The culprit is behind a lazy constant, as from mx.load, which a real run evaluates; or it came
        # from a function that was imported by name.
        run_guarded(fn, inputs)
        with reaching_everywhere():
            return _capture_with_rules(fn, inputs)


def capture_repeatable(fn: FlatFunction, inputs: Sequence[mx.array]) -> Graph:
    """Like `capture`, if `fn` gives the same graph twice running. Its first call may fill caches."""
    previous = capture(fn, inputs)
    for _ in range(2):
        graph = capture(fn, inputs)
        if same_graph(previous, graph):
            return graph
        previous = graph
    raise NotStatic(
        "The function differs from call to call, as with a cache, a counter or NumPy's random numbers, "
        "and a program would freeze one call. Pass what changes as an input."
    )


def same_graph(first: Graph, second: Graph) -> bool:
    """Whether they have the same nodes, wired alike, and equal constants."""

    def steps(graph: Graph) -> list[object]:
        numbers = {value: i for i, value in enumerate(graph.inputs)}

        def numbered(values: Sequence[Value]) -> list[object]:
            return [(numbers.setdefault(x, len(numbers)), x.shape, x.dtype, x.is_constant) for x in values]

        nodes = [(node.op, node.attrs, numbered(node.inputs), numbered(node.outputs)) for node in graph.nodes]
        return [*nodes, numbered(graph.outputs)]

    def constants(graph: Graph) -> list[mx.array]:
        values = dict.fromkeys([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
        return [x.data for x in values if x.data is not None]

    before, now = constants(first), constants(second)
    if len(before) != len(now) or repr(steps(first)) != repr(steps(second)):
        return False
    return all(
        same or not differs(a, b) for same, a, b in zip(same_arrays(before, now), before, now, strict=True)
    )


def run_guarded(fn: FlatFunction, inputs: Sequence[mx.array]) -> list[mx.array]:
    """Evaluate `fn` for real, with the same care for its inputs and modules as tracing takes."""
    with _guarding_state(None):
        outputs = as_list(fn(*map(alias, inputs)))
        evaluate(outputs)
    return outputs


def rehearse(fn: FlatFunction, inputs: Sequence[mx.array]) -> list[mx.array]:
    """Run the Python code of `fn` as tracing does, for the shapes of its results. Nothing is computed."""
    return with_placeholders(partial(_results, fn, CustomFunctions(Recorder(), "body")), inputs)


def _capture_with_rules(fn: FlatFunction, inputs: Sequence[mx.array], mode: Mode = "detect") -> Graph:
    try:
        return _capture(fn, inputs, mode)
    except NeedsMode as needed:
        return _capture_with_rules(fn, inputs, needed.mode)
    except NotExportable as error:
        if (mode, error.primitive) != ("detect", "CustomTransforms"):
            raise
        return _capture(fn, inputs, "body")


def _capture(fn: FlatFunction, inputs: Sequence[mx.array], mode: Mode, may_skip_loops: bool = True) -> Graph:
    recorder = Recorder(may_skip_loops=may_skip_loops)
    custom = CustomFunctions(recorder, mode)

    def run(placeholders: list[mx.array]) -> tuple[slice, slice]:
        return recorder.keep(placeholders), recorder.keep(_results(fn, custom, placeholders))

    try:
        given, results = with_placeholders(run, inputs)
    except (ValueError, RuntimeError) as error:
        if recorder.skipped_loop:
            return _capture(fn, inputs, mode, may_skip_loops=False)
        _explain(error)
        raise
    if custom.differentiated:
        raise NeedsMode("detour")
    nodes, values = _read_graph(recorder.arrays)
    recorder.annotate(nodes, values)
    for value in values[given]:
        value.data = None
    graph = Graph(values[given], nodes, values[results])
    graph = custom.splice(graph, values) if custom.detours else graph.pruned()
    if kernels := [node for node in graph.nodes if node.op == "CustomKernel"]:
        _describe_kernels(kernels, fn, inputs, mode)
    return graph


def _read_graph(arrays: Sequence[mx.array]) -> tuple[list[Node], list[Value]]:
    """The nodes behind `arrays`, in the exporter's order, and each array's value."""
    exported = describe(arrays)
    values = {name: Value.constant(data) for name, data in exported.constants.items()}
    nodes = []
    for primitive in exported.primitives:
        results = {name: Value(shape, dtype) for name, (shape, dtype) in primitive.outputs.items()}
        inputs = tuple(values[name] for name in primitive.inputs)
        nodes.append(Node(primitive.op, inputs, tuple(results.values()), primitive.attrs))
        values.update(results)
    return nodes, [values[name] for name in exported.outputs]


def _describe_kernels(kernels: list[Node], fn: FlatFunction, inputs: Sequence[mx.array], mode: Mode) -> None:
    if any(OPAQUE in node.attrs["name"] for node in kernels):
        raise ConversionError("A custom rule cannot be captured beside an op that MLX does not export")
    custom, zeros = CustomFunctions(Recorder(), mode), [mx.zeros(x.shape, x.dtype) for x in inputs]
    outputs = with_placeholders(lambda _: _results(fn, custom, zeros), [])
    outputs += [
        gradient for detour in custom.detours for gradient in custom.recorder.arrays[detour.gradients]
    ]
    for node, init_value in zip(kernels, init_values([node.attrs for node in kernels], outputs), strict=True):
        node.attrs = call_of(node.attrs, len(node.inputs) + len(node.outputs), init_value)


def _results(fn: FlatFunction, custom: CustomFunctions, inputs: list[mx.array]) -> list[mx.array]:
    if custom.mode != "map":
        return _traced(fn, custom, *inputs)
    # The notes would describe the graph before it is mapped, so they go to another recorder.
    mapped = mx.vmap(partial(_traced, fn, CustomFunctions(Recorder(), "map")))
    return [y.squeeze(0) for y in mapped(*(x[None] for x in inputs))]


def _traced(fn: FlatFunction, custom: CustomFunctions, *inputs: mx.array) -> list[mx.array]:
    recorder = custom.recorder

    def trace_op(called: op.Op, portable: op.Form, operands: op.Operands) -> op.Arrays:
        with recorder.within(called.name, operands, called.float32) as results:
            results.extend(portable(*operands))
        return tuple(results)

    token = op.tracer.set(trace_op)
    try:
        with intercepting(custom), _guarding_state(recorder):
            outputs = fn(*inputs)
    finally:
        op.tracer.reset(token)
    return as_list(outputs)


@contextmanager
def _guarding_state(recorder: Recorder | None) -> Iterator[None]:
    """Refuse a function whose next call would differ from this one, and leave its modules as they were."""
    watcher, key = ModuleWatcher(recorder), mx.random.state[0]  # type: ignore[index]
    with watcher.watching():
        yield
    advice = (
        "A module is in training mode: call .eval() on it. Otherwise "
        if watcher.is_training
        else "To convert it, "
    )
    if mx.random.state[0] is not key:  # type: ignore[index]
        place = f" at {recorder.draws[0]}" if recorder and recorder.draws else ""
        raise (NotStatic if place else _DrawsUnseen)(
            f"The function draws random numbers{place}, and a program would repeat one draw for ever. "
            f"{advice}pass the random values, or a key, as an input; or convert "
            "mlxbridge.with_noise_input(fn)."
        )
    if watcher.changed:
        raise _StateChanged(
            f"The function overwrites {', '.join(watcher.changed[:4])}, which a program would freeze. "
            f"{advice}pass that state in and return it."
        )


def _explain(error: Exception) -> None:
    """Raise a clearer error in place of MLX's, if it is one that tracing causes."""
    if isinstance(error, ValueError) and "[eval]" in str(error):
        line = innermost_place(traceback.extract_tb(error.__traceback__))
        place = f" at {line}" if line else ""
        raise NotStatic(
            f"The function reads the value of an array that depends on its inputs{place}. A program cannot "
            "hold Python control flow that depends on data: use mx.where, and leave out print and mx.eval."
        ) from error
    if "Not implemented for" in str(error) or "NYI" in str(error):
        raise ConversionError(
            f"MLX cannot transform part of the function while tracing it: {error}"
        ) from error
