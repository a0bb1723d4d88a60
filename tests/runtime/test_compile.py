"""`compile`, with the simulator standing in where there is no Core ML."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxbridge
from mlxbridge.coreml import format
from mlxbridge.runtime import compilation

X = mx.random.normal((2, 8), key=mx.random.key(0))


@pytest.fixture
def conversions(monkeypatch):
    """The programs that `compile` makes."""
    made, convert = [], compilation.convert_functions

    def counted(*args, **kwargs):
        made.append(convert(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(format, "_is_ready", lambda: True)
    monkeypatch.setattr(compilation, "convert_functions", counted)
    return made


def test_without_core_ml_it_is_plain_mlx(conversions, monkeypatch):
    monkeypatch.setattr(format, "_is_ready", lambda: False)
    assert mx.array_equal(mlxbridge.compile(mx.exp)(X), mx.exp(X))
    assert not conversions


def test_the_most_recent_shapes_are_kept(conversions):
    fast = mlxbridge.compile(lambda x, gain: x * gain, max_programs=2)
    calls = [(1, 2), (1, 2), (2, 2), (1, 2), (1, 3), (1, 2), (2, 2)]
    counts = []
    for size, gain in calls:
        assert fast(mx.ones(size), gain=gain).tolist() == [gain] * size
        counts.append(len(conversions))
    assert counts == [1, 1, 2, 2, 3, 3, 4]


def scaled_in_place(model):
    model.layers[0].weight *= 2


def row_assigned(model):
    model.layers[0].weight[0] = 5.0


CHANGES = {
    "update": lambda model: model.update({"layers": [{"bias": mx.full((8,), 3.0)}]}),
    "in place": scaled_in_place,
    "assignment": row_assigned,
    "setting": lambda model: setattr(model.layers[1], "eps", 4.0),
    "layer added": lambda model: model.layers.append(nn.Tanh()),
    "layer replaced": lambda model: model.layers.__setitem__(0, nn.Linear(8, 8)),
}
HOLDERS = {
    "module": lambda model: model,
    "method": lambda model: model.__call__,
    "closure": lambda model: lambda x: model(x),
    "object": lambda model: partial(
        lambda holder, x: holder.models["a"](x), SimpleNamespace(models={"a": model})
    ),
    "transformed": lambda model: mx.checkpoint(lambda x: model(x)),
}


@pytest.mark.parametrize(
    ("change", "holder"), [*((change, "module") for change in CHANGES), *(("in place", h) for h in HOLDERS)]
)
def test_weights_are_never_stale(conversions, change, holder):
    model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8))
    fast = mlxbridge.compile(HOLDERS[holder](model), precision="float32")
    before = fast(X)
    assert mx.array_equal(fast(X), before) and len(conversions) == 1
    CHANGES[change](model)
    assert not mx.allclose(model(X), before, atol=1e-2)
    assert mx.allclose(fast(X), model(X), atol=1e-5)


OFFSET = 0.0


@dataclass
class Arguments:
    scale: float = 1.0


def shifted_model():
    class Shifted(nn.Module):
        gain = 1.0

        def __init__(self):
            super().__init__()
            self.layer, self.args, self.act = nn.Linear(8, 8), Arguments(), mx.sin
            self.terms, self.table, self.host = [1.0, [2.0]], {"a": 1.0}, np.ones(8, np.float32)
            self.flags = {"square"}

        @property
        def extra(self):
            return getattr(self, "bonus", 0) + OFFSET

        def __call__(self, x):
            y = self.act(self.layer(x)) * self.args.scale * self.gain * mx.array(self.host)
            y = y * y if "square" in self.flags else y
            return y + self.terms[0] + sum(self.terms[1]) + sum(self.table.values()) + self.extra

    return Shifted()


OTHER_CHANGES = {
    "dataclass field": lambda m, _: setattr(m.args, "scale", 3.0),
    "function": lambda m, _: setattr(m, "act", mx.tanh),
    "list item": lambda m, _: m.terms.__setitem__(0, 5.0),
    "inner list": lambda m, _: m.terms[1].append(4.0),
    "dict": lambda m, _: m.table.update(b=2.0),
    "set": lambda m, _: m.flags.clear(),
    "NumPy array": lambda m, _: m.host.fill(3),
    "class attribute": lambda m, _: setattr(type(m), "gain", 4.0),
    "new class attribute": lambda m, _: setattr(type(m), "bonus", 4.0),
    "method": lambda m, _: setattr(type(m), "__call__", lambda self, x: x),
    "class": lambda m, _: setattr(m.layer, "__class__", nn.Identity),
    "global": lambda m, patch: patch.setitem(globals(), "OFFSET", 7.0),
}


@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_settings_are_never_stale(conversions, change, monkeypatch):
    model = shifted_model()
    fast = mlxbridge.compile(model, precision="float32")
    before = fast(X)
    OTHER_CHANGES[change](model, monkeypatch)
    assert not mx.allclose(model(X), before, atol=1e-2)
    assert mx.allclose(fast(X), model(X), atol=1e-5)


def test_a_change_that_the_function_does_not_use_needs_no_conversion(conversions):
    model = nn.Linear(8, 8)
    fast = mlxbridge.compile(model)
    for model.step in range(3):
        assert mx.allclose(fast(X), model(X), atol=1e-2)
    assert len(conversions) == 1


def test_a_rebound_array_is_noticed(conversions):
    gain = mx.array(2.0)
    fast = mlxbridge.compile(lambda x: x * gain)
    assert fast(mx.ones(1)).item() == 2
    gain = mx.array(3.0)
    assert fast(mx.ones(1)).item() == 3


def test_integers_past_core_mls_range_run_in_mlx(conversions):
    fast = mlxbridge.compile(lambda i: i + 1)
    assert [fast(mx.array(i, mx.int64)).item() for i in (1, 2**40)] == [2, 2**40 + 1]


def test_gradients_come_from_mlx(conversions):
    model = nn.Linear(8, 1)
    fast = mlxbridge.compile(model)
    fast(X)
    assert mx.allclose(mx.grad(lambda x: fast(x).sum())(X), model.weight)
    assert mx.allclose(nn.value_and_grad(model, lambda: fast(X).sum())()[1]["weight"], X.sum(0))
    assert len(conversions) == 1


def test_dropout_in_training_stays_random(conversions):
    dropout = nn.Dropout(0.5).eval()
    fast, ones = mlxbridge.compile(dropout), mx.ones(200)
    assert fast(ones).all()
    dropout.train()
    with pytest.warns(RuntimeWarning, match="runs this call in MLX.*random"):
        assert not mx.array_equal(fast(ones), fast(ones))
