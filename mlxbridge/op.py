"""The one place that picks an op's kernel, portable form or tracer, and attaches its transforms."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any, cast

import mlx.core as mx

from mlxbridge.msl import CannotLaunch, Target, choose_target, current_backend

Arrays = tuple[mx.array, ...]
Operands = Sequence[mx.array | None]
Form = Callable[..., Arrays]

_MAX_REPLAYS = 64  # sets of shapes per op; later ones run Python each time

# Graph capture sets this. It is called as tracer(op, portable_form, operands) in place of the op.
tracer: ContextVar[Callable[["Op", Form, Operands], Arrays] | None] = ContextVar("tracer", default=None)

_log: ContextVar[list[tuple[str, str]] | None] = ContextVar("log", default=None)


@contextmanager
def recording() -> Iterator[list[tuple[str, str]]]:
    """Collect (op name, path) for each op that this thread runs; a path is a target or "portable"."""
    paths: list[tuple[str, str]] = []
    token = _log.set(paths)
    try:
        yield paths
    finally:
        _log.reset(token)


@dataclass(frozen=True, eq=False)
class Op:
    """A function written twice: as plain MLX ops, and as kernel launches.

    Call it as `op(*operands, **static)`: operands are checked arrays or None, static values are
    hashable, and the result is a tuple of arrays.

    Attributes:
        portable: `portable(*operands, **static)`, in plain MLX ops.
        kernel: `kernel(target, *operands, **static)`, with the same results.
        backward: `backward(target, operands, cotangents, outputs, **static)` gives one gradient
            (or None, for zero) per operand. Without it, the portable form is differentiated.
            All that it gives is evaluated, wanted or not, and `mx.compile` fuses none of it.
        batched: Positions of the operands whose first axis is a batch axis, as every output's is.
            `mx.vmap` over only these stays on the kernel.
        float32: Conversion must keep the op's arithmetic in float32, as a recurrent state needs.
        replay: The launches depend on shapes, dtypes and static values alone, so on a GPU
            `mx.compile` may repeat them without running Python. For ops that get small inputs.
    """

    name: str
    portable: Form
    kernel: Form | None = None
    backward: Callable[..., Operands] | None = None
    batched: Collection[int] = ()
    float32: bool = False
    replay: bool = False
    _replays: dict[Hashable, Form] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, *operands: mx.array | None, **static: Hashable) -> Arrays:
        trace = tracer.get()
        if trace is not None:
            return trace(self, partial(self.portable, **static), operands)
        if self.kernel is None or current_backend() == "portable":
            _note(self.name, "portable")
            return self.portable(*operands, **static)
        target = choose_target()
        # A replay would not show in the log.
        if self.replay and target in ("metal", "cuda") and _log.get() is None:
            key = (*[x if x is None else x.shape for x in operands], *static.items())
            if key not in self._replays and len(self._replays) < _MAX_REPLAYS:
                self._replays[key] = mx.compile(lambda *arrays: self._run(target, arrays, static))
            if key in self._replays:
                return self._replays[key](*operands)
        return self._run(target, operands, static)

    @cached_property
    def with_portable_gradient(self) -> "Op":
        """This op, for a call that needs a gradient which `backward` leaves out, such as a window's."""
        return replace(self, backward=None)

    def _run(self, target: Target, operands: Operands, static: dict[str, Hashable]) -> Arrays:
        present = tuple([i for i, x in enumerate(operands) if x is not None])
        run = _bind(self, target, len(operands), present, **static)
        return run(*operands) if len(present) == len(operands) else run(*[operands[i] for i in present])


def _note(name: str, path: str) -> None:
    log = _log.get()
    if log is not None:
        log.append((name, path))


@lru_cache(maxsize=1024, typed=True)
def _bind(op: Op, target: Target, count: int, present: tuple[int, ...], /, **static: Hashable) -> Form:
    """The op as a function of the operands that are not None: MLX's rules miscount any other argument."""
    assert op.kernel is not None
    kernel: Form = partial(op.kernel, target, **static)
    portable: Form = partial(op.portable, **static)
    if len(present) < count:
        kernel, portable = (_restricted(form, [None] * count, present) for form in (kernel, portable))

    def backward(arrays: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        assert op.backward is not None
        operands = _replaced([None] * count, present, arrays)
        grads = op.backward(target, operands, cotangents, outputs, **static)
        return tuple(_gradient_for(x, grads[i]) for i, x in zip(present, arrays, strict=True))

    batched = [at for at, i in enumerate(present) if i in op.batched]
    return _transformable(op.name, target, portable, kernel, backward if op.backward else None, batched)


def _transformable(
    name: str,
    target: Target,
    portable: Form,
    kernel: Form,
    backward: Callable[[Arrays, Arrays, Arrays], Arrays] | None = None,
    batched: Collection[int] = (),
) -> Form:
    """Give a kernel a rule for every transform, since MLX sees a host kernel's result as a constant."""

    @mx.custom_function
    def run(*arrays: mx.array) -> Arrays:
        # MLX's kernels take no empty arrays.
        if all([x.size for x in arrays]):
            try:
                outputs = tuple(kernel(*arrays))
            except CannotLaunch:
                pass
            else:
                _note(name, target)
                return outputs
        _note(name, "portable")
        return tuple(portable(*arrays))

    @cache
    def gradient(count: int, end: int) -> Form:
        """A function of the operands, then the cotangents from `count` on, then the outputs from `end` on."""

        def by_portable(*args: mx.array) -> Arrays:
            return tuple(mx.vjp(portable, list(args[:count]), list(args[count:end]))[1])

        def by_kernel(*args: mx.array) -> Arrays:
            assert backward is not None
            return backward(args[:count], args[count:end], args[end:])

        # The backward kernel is an op too, so that it has second derivatives and can be mapped.
        return _transformable(f"{name}.backward", target, by_portable, by_kernel) if backward else by_portable

    @run.vjp
    def _(primals: Any, cotangents: Arrays, outputs: Arrays) -> Arrays:
        arrays = _as_tuple(primals)
        return gradient(len(arrays), len(arrays) + len(outputs))(*arrays, *cotangents, *outputs)

    @run.jvp
    def _(primals: Any, tangents: Any) -> Arrays:
        arrays, tangents = _as_tuple(primals), _as_tuple(tangents)
        moving = [i for i, t in enumerate(tangents) if t is not None]
        form = _restricted(portable, arrays, moving)
        return tuple(mx.jvp(form, [arrays[i] for i in moving], [tangents[i] for i in moving])[1])

    @run.vmap
    def _(inputs: Any, in_axes: Any) -> tuple[Arrays, tuple[int, ...]]:
        arrays, axes = _as_tuple(inputs), _as_tuple(in_axes)
        mapped = {i: axis for i, axis in enumerate(axes) if axis is not None}
        if all(i in batched for i in mapped):
            outputs = _fold_into_batch(cast(Form, run), arrays, mapped, batched)
        else:
            form = mx.vmap(_restricted(portable, arrays, list(mapped)), in_axes=tuple(mapped.values()))
            outputs = tuple(form(*(arrays[i] for i in mapped)))
        return outputs, (0,) * len(outputs)

    return cast(Form, run)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """MLX hands a rule a lone argument unwrapped."""
    return value if isinstance(value, tuple) else (value,)


def _gradient_for(operand: mx.array, grad: mx.array | None) -> mx.array:
    return mx.zeros_like(operand) if grad is None else grad.astype(operand.dtype)


def _replaced(operands: Operands, positions: Sequence[int], values: Arrays) -> tuple[mx.array | None, ...]:
    result = list(operands)
    for i, value in zip(positions, values, strict=True):
        result[i] = value
    return tuple(result)


def _restricted(form: Form, operands: Operands, free: Sequence[int]) -> Form:
    """`form` as a function of the operands at positions `free` alone."""
    return lambda *values: tuple(form(*_replaced(operands, free, values)))


def _fold_into_batch(run: Form, arrays: Arrays, mapped: dict[int, int], batched: Collection[int]) -> Arrays:
    size = next(arrays[i].shape[axis] for i, axis in mapped.items())
    folded, batch = list(arrays), 0
    for i in batched:
        x = arrays[i]
        x = mx.moveaxis(x, mapped[i], 0) if i in mapped else mx.broadcast_to(x, (size, *x.shape))
        folded[i], batch = x.flatten(0, 1), x.shape[1]
    return tuple(y.reshape(size, batch, *y.shape[1:]) for y in run(*folded))
