"""Capture leaves MLX and users' state as they were, and notices when MLX itself has changed."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxbridge
from mlxbridge import MLXBridgeError
from mlxbridge.capture import assumptions, stand_ins, trace
from mlxbridge.internals import export, kernel_calls, primitives, wrappers
from mlxbridge.internals.patching import Replacement, patch

X = mx.random.normal((2, 8), key=mx.random.key(0))


@pytest.mark.parametrize("outer", [lambda f: f, mx.checkpoint, mx.vmap, mx.compile])
@pytest.mark.parametrize("state", ["inputs", "outputs"])
def test_a_compiled_function_keeps_its_captured_weights(outer, state):
    layer = nn.Linear(8, 3)
    weight, bias = np.array(layer.weight), np.array(layer.bias)
    compiled = mx.compile(lambda x: layer(x), **{state: layer.state})
    program = mlxbridge.convert(outer(compiled), X, precision="float32")
    np.testing.assert_array_equal(layer.weight, weight)
    np.testing.assert_allclose(program(-X), -np.array(X) @ weight.T + bias, atol=1e-6)


def test_a_compiled_gradient_keeps_its_captured_weights():
    layer = nn.Linear(8, 3)
    weight = np.array(layer.weight)
    gradient = nn.value_and_grad(layer, lambda x: layer(x).sum())
    program = mlxbridge.convert(mx.compile(lambda x: gradient(x)[1]["weight"], layer.state, layer.state), X)
    np.testing.assert_array_equal(layer.weight, weight)
    np.testing.assert_allclose(program(X)[0], np.array(X).sum(0), atol=1e-2)


def test_a_missing_function_leaves_mlx_untouched(monkeypatch):
    monkeypatch.delattr(mx, "bitwise_invert")
    present = [(owner, name) for owner, name, _ in stand_ins.STAND_INS if hasattr(owner, name)]
    before = [getattr(owner, name) for owner, name in present]
    with pytest.raises(MLXBridgeError, match="has no bitwise_invert"):
        mlxbridge.convert(mx.exp, X)
    assert [getattr(owner, name) for owner, name in present] == before
    monkeypatch.undo()
    assert mlxbridge.convert(mx.exp, X).report


def test_patches_can_be_undone_in_any_order():
    class Base:
        size = 1

    class Derived(Base):
        pass

    first, second = (patch([Replacement(Derived, "size", size)]) for size in (2, 3))
    first.close()
    assert Derived.size == 3
    second.close()
    assert Derived.size == 1 and "size" not in vars(Derived)


def test_code_that_asks_for_the_device_is_captured_as_on_a_cpu(monkeypatch):
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    graph = trace(lambda x: mx.sin(x) if mx.default_device() == mx.gpu else mx.cos(x), X)
    assert [node.op for node in graph.nodes] == ["Cos"]


CHANGES = {
    "enum order": (
        assumptions.check_attributes,
        lambda change: change.setitem(
            primitives._KINDS, "Reduce", ("and", "or", "sum", "prod", "max", "min")
        ),
        "numbers of its variants.*Reduce",
    ),
    "field order": (
        assumptions.check_attributes,
        lambda change: change.setitem(primitives._FIELDS, "Scan", "kind axis inclusive reverse"),
        "order of a primitive's settings.*Scan",
    ),
    "error text": (
        export._check_events,
        lambda change: change.setattr(export, "_NO_STATE", "another text"),
        "how it refuses",
    ),
    "gc order": (
        wrappers._check_order,
        lambda change: change.setattr(
            wrappers, "_referents", lambda f, real=wrappers._referents: real(f)[::-1]
        ),
        "holds its parts",
    ),
    "wrappers": (
        wrappers._check_kinds,
        lambda change: change.setattr(wrappers, "_are_axes", lambda _: False),
        "differ from mx.grad and mx.vmap",
    ),
    "file layout": (
        assumptions.check_kernel_calls,
        lambda change: change.setattr(kernel_calls, "_init_value", lambda *_: None),
        "layout of an .mlxfn file",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mlx_is_named(name, monkeypatch):
    check, change, message = CHANGES[name]
    kernel = mlxbridge.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0];")
    launch = {
        "output_shapes": [(1,)],
        "output_dtypes": [mx.float32],
        "grid": (1, 1, 1),
        "threadgroup": (1, 1, 1),
    }
    check.cache_clear()
    change(monkeypatch)
    with pytest.raises(MLXBridgeError, match=f"MLX .* has changed .*{message}"):
        trace(mx.compile(lambda x: kernel(inputs=[x], **launch)), X)
