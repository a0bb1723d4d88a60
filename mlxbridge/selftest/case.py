"""A call with its oracle, and how the two are compared on each path."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import mlx.core as mx
import numpy as np

from mlxbridge.accuracy import RESOLUTION, error_of, on_host
from mlxbridge.arrays import as_list
from mlxbridge.msl import backend
from mlxbridge.op import recording
from mlxbridge.runtime import convert, load

PathName = Literal["portable", "cpu", "emulator", "cuda", "metal", "coreml"]
PATHS: tuple[PathName, ...] = get_args(PathName)

# A central difference of a flat function is rounding noise of about this size.
_FLAT = 1e-7


@dataclass(frozen=True)
class Case:
    """One call of a function, and of its oracle.

    Attributes:
        function: Takes the inputs as MLX arrays, and returns an array or a tuple.
        oracle: The same in float64 NumPy.
        inputs: Float64 ones are rounded to `dtype` first, and the oracle gets the rounded values. Float32
            ones stay float32.
        ops: Names of the `Op`s that must run on the path under test.
        out_dtypes: By default `dtype`, or complex64 where the oracle's result is complex.
        grad: Positions of the inputs whose gradient is checked; by default every inexact one.
        tolerance: As a share of each result's peak. Float16 and bfloat16 are allowed their own rounding.
        paths: Those that the tests take, if not all.
        slope: What the gradient is that of, where it is not the oracle.
    """

    name: str
    function: Callable[..., Any]
    oracle: Callable[..., Any]
    inputs: Sequence[np.ndarray]
    ops: Sequence[str] = ()
    dtype: mx.Dtype = mx.float32
    out_dtypes: Sequence[mx.Dtype] | None = None
    grad: Sequence[int] | None = None
    tolerance: float = 1e-5
    paths: Sequence[str] | None = None
    slope: Callable[..., Any] | None = None

    def arrays(self) -> list[mx.array]:
        return [narrow(x, self.dtype) for x in self.inputs]

    def expected(self) -> list[np.ndarray]:
        return [np.asarray(y) for y in as_list(self.oracle(*map(wide, self.arrays())))]

    def gradient_error(self, directions: int = 1) -> float:
        """The largest miss of a gradient, in a measure that the tolerance for values suits."""
        arrays, worst = self.arrays(), 0.0
        inexact = [i for i, x in enumerate(arrays) if mx.issubdtype(x.dtype, mx.inexact)]
        positions = inexact if self.grad is None else self.grad
        oracle = self.slope or self.oracle
        for i, gradient, miss in gradient_misses(self.function, oracle, arrays, positions, directions):
            if (gradient.shape, gradient.dtype) != (arrays[i].shape, arrays[i].dtype):
                raise AssertionError(f"gradient {i} has shape {gradient.shape} and {gradient.dtype}")
            # Along a random direction, the miss is seldom more than four times the error's norm.
            size = 4 * float(np.linalg.norm(wide(gradient)))
            if not miss <= _FLAT:
                worst = max(worst, miss / size if size > 0 and np.isfinite(miss) else np.inf)
        return worst

    def measure(self) -> tuple[float, set[str]]:
        """The largest error in the values and gradients, and the targets whose kernels ran."""
        with recording() as ran:
            error = largest_error(self.function(*self.arrays()), self.expected())
            error = max(error, self.gradient_error())
        return error, {path for _, path in ran} - {"portable"}

    def check(self, path: PathName) -> None:
        """Raise unless dtypes, values and gradients are right on a path, and `ops` took it."""
        if path == "coreml":
            for precision in ("float32", "float16"):
                self._check_values(self._run_saved_package(precision), self.tolerance)
            return
        with running_on(path), recording() as ran:
            self._check_values(self.function(*self.arrays()), self.tolerance)
            _hold("a gradient", self.gradient_error(directions=2), self.tolerance, self.dtype)
        taken = {where for name, where in ran if name.removesuffix(".backward") in self.ops}
        if set(self.ops) - {name for name, _ in ran} or taken - {path}:
            raise AssertionError(f"expected {self.ops} on the {path} path, but ran {ran}")

    def _check_values(self, outputs: Any, tolerance: float) -> None:
        outputs, expected = as_list(outputs), self.expected()
        dtypes = self.out_dtypes or [mx.complex64 if np.iscomplexobj(y) else self.dtype for y in expected]
        if [y.dtype for y in outputs] != list(dtypes):
            raise AssertionError(f"the results are {[y.dtype for y in outputs]}, not {list(dtypes)}")
        for i, (result, wanted) in enumerate(zip(outputs, expected, strict=True)):
            _hold(f"result {i}", largest_error(result, wanted), tolerance, result.dtype)

    def _run_saved_package(self, precision: Literal["float32", "float16"]) -> Any:
        """Verification is off, since its repairs would hide a fault."""
        program = convert(self.function, *self.arrays(), precision=precision, verify=False)
        if [segment.backend for segment in program.plan.segments] != ["coreml"]:
            raise AssertionError(f"it is not one Core ML segment:\n{program.plan}")
        with tempfile.TemporaryDirectory() as folder:
            program.save(Path(folder, "case.mlpackage"))
            return load(Path(folder, "case.mlpackage"))(*self.arrays())


def _hold(what: str, error: float, tolerance: float, dtype: mx.Dtype) -> None:
    limit = max(tolerance, 2.05 * RESOLUTION.get(dtype, 0))
    if not error <= limit:
        raise AssertionError(f"{what} is off by {error:.1e}, and the limit is {limit:.1e}")


@contextmanager
def running_on(path: PathName) -> Iterator[None]:
    device = {"cpu": mx.cpu, "cuda": mx.gpu, "metal": mx.gpu}.get(path)
    forced: Any = path if path in ("portable", "emulator") else "auto"
    with mx.stream(mx.default_device() if device is None else device), backend(forced):
        yield


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def narrow(x: np.ndarray, dtype: mx.Dtype = mx.float32) -> mx.array:
    """Float64 rounded to `dtype`, and complex128 to complex64; other dtypes stay as they are."""
    x = np.asarray(x)
    if x.dtype == np.float64:
        return mx.array(x.astype(np.float32)).astype(dtype)
    return mx.array(x.astype(np.complex64) if x.dtype == np.complex128 else x)


def wide(x: mx.array) -> np.ndarray:
    """An MLX array as float64 or complex128 NumPy; integers and booleans stay as they are."""
    return doubled(on_host(x))


def doubled(x: np.ndarray) -> np.ndarray:
    return x.astype({"f": np.float64, "c": np.complex128}.get(x.dtype.kind, x.dtype))


def largest_error(outputs: Any, expected: Any) -> float:
    """`error_of` over a function's results, whose shapes must be right."""
    errors = [0.0]
    for result, wanted in zip(as_list(outputs), as_list(expected), strict=True):
        if result.shape != wanted.shape:
            raise AssertionError(f"a result has shape {result.shape} instead of {wanted.shape}")
        errors.append(error_of(wide(result) if isinstance(result, mx.array) else result, wanted))
    return max(errors)


def gradient_misses(
    function: Callable[..., Any],
    oracle: Callable[..., Any],
    inputs: Sequence[mx.array],
    positions: Sequence[int],
    directions: int = 1,
) -> Iterator[tuple[int, mx.array, float]]:
    """(position, its gradient, how far that is from a central difference of the oracle), per direction.

    Along a random direction an error in any element shows, at a cost of two oracle calls.
    """
    if not positions:
        return
    random = np.random.default_rng(0)
    point = list(map(wide, inputs))

    def noise(like: mx.array) -> np.ndarray:
        real = random.standard_normal(like.shape)
        return real + 1j * random.standard_normal(like.shape) if like.dtype == mx.complex64 else real

    def forward(*values: mx.array) -> list[mx.array]:
        given = dict(zip(positions, values, strict=True))
        return as_list(function(*(given.get(i, x) for i, x in enumerate(inputs))))

    primals = [inputs[i] for i in positions]
    cotangents = [narrow(noise(y)).astype(y.dtype) for y in forward(*primals)]

    def loss(i: int, value: np.ndarray) -> float:
        outputs = as_list(oracle(*point[:i], value, *point[i + 1 :]))
        return sum(np.vdot(wide(c), y).real for c, y in zip(cotangents, outputs, strict=True))

    for i, gradient in zip(positions, mx.vjp(forward, primals, cotangents)[1], strict=True):
        step = 1e-6 * (np.abs(point[i]).max(initial=0) or 1)
        for _ in range(directions):
            direction = noise(inputs[i])
            rise = loss(i, point[i] + step * direction) - loss(i, point[i] - step * direction)
            yield i, gradient, abs(np.vdot(wide(gradient), direction).real - rise / (2 * step))
