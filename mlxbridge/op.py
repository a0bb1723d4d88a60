"""The one place that picks an op's kernel, portable form or tracer, and attaches its transforms."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from mlxbridge.msl import CannotLaunch, Target, choose_target, current_backend

Arrays = tuple[mx.array, ...]
Operands = Sequence[mx.array | None]
Form = Callable[..., Arrays]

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
        batched: Positions of the operands whose first axis is a batch axis, as every output's is.
            `mx.vmap` over only these stays on the kernel.
        float32: Conversion must keep the op's arithmetic in float32, as a recurrent state needs.
    """

    name: str
    portable: Form
    kernel: Form | None = None
    backward: Callable[..., Operands] | None = None
    batched: Collection[int] = ()
    float32: bool = False

    def __call__(self, *operands: mx.array | None, **static: Hashable) -> Arrays:
        trace = tracer.get()
        if trace is not None:
            return trace(self, partial(self.portable, **static), operands)
        if self.kernel is None or current_backend() == "portable":
            _note(self.name, "portable")
            return self.portable(*operands, **static)
        return _bind(self, choose_target(), **static)(*operands)


def _note(name: str, path: str) -> None:
    log = _log.get()
    if log is not None:
        log.append((name, path))


@lru_cache(maxsize=1024, typed=True)
def _bind(op: Op, target: Target, /, **static: Hashable) -> Form:
    assert op.kernel is not None
    return _transformable(
        op.name,
        target,
        partial(op.portable, **static),
        partial(op.kernel, target, **static),
        op.backward and partial(op.backward, target, **static),
        op.batched,
    )


def _transformable(
    name: str,
    target: Target,
    portable: Form,
    kernel: Form,
    backward: Callable[..., Operands] | None = None,
    batched: Collection[int] = (),
) -> Form:
    """Give a kernel a rule for every transform, since MLX sees a host kernel's result as a constant."""

    @mx.custom_function
    def run(*operands: mx.array | None) -> Arrays:
        try:
            # MLX's kernels take no empty arrays.
            if all(x is None or x.size for x in operands):
                outputs = tuple(kernel(*operands))
                _note(name, target)
                return outputs
        except CannotLaunch:
            pass
        _note(name, "portable")
        return tuple(portable(*operands))

    @run.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> Operands:
        operands = _as_tuple(primals)
        count, ends = len(operands), len(operands) + len(outputs)
        present = [i for i, x in enumerate(operands) if x is not None]

        def by_portable(*args: Any) -> Arrays:
            form = _restricted(portable, args[:count], present)
            return tuple(mx.vjp(form, [args[i] for i in present], list(args[count:ends]))[1])

        def by_kernel(*args: Any) -> Arrays:
            assert backward is not None
            grads = backward(args[:count], args[count:ends], args[ends:])
            return tuple(_gradient_for(args[i], grads[i]) for i in present)

        # The backward kernel is an op too, so that it has second derivatives and can be mapped.
        rule = _transformable(f"{name}.backward", target, by_portable, by_kernel) if backward else by_portable
        grads = dict(zip(present, rule(*operands, *cotangents, *outputs), strict=True))
        return tuple(grads.get(i) for i in range(count))

    @run.jvp
    def _(primals: Any, tangents: Any) -> Arrays:
        operands, tangents = _as_tuple(primals), _as_tuple(tangents)
        moving = [i for i, t in enumerate(tangents) if t is not None]
        form = _restricted(portable, operands, moving)
        return tuple(mx.jvp(form, [operands[i] for i in moving], [tangents[i] for i in moving])[1])

    @run.vmap
    def _(inputs: Any, in_axes: Any) -> tuple[Arrays, tuple[int, ...]]:
        operands, axes = _as_tuple(inputs), _as_tuple(in_axes)
        mapped = [i for i, axis in enumerate(axes) if axis is not None]
        if all(i in batched for i in mapped):
            outputs = _fold_into_batch(run, operands, axes, batched)
        else:
            form = mx.vmap(_restricted(portable, operands, mapped), in_axes=tuple(axes[i] for i in mapped))
            outputs = tuple(form(*(operands[i] for i in mapped)))
        return outputs, (0,) * len(outputs)

    return run


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """MLX hands a rule a lone argument unwrapped."""
    return value if isinstance(value, tuple) else (value,)


def _gradient_for(operand: mx.array, grad: mx.array | None) -> mx.array:
    return mx.zeros_like(operand) if grad is None else grad.astype(operand.dtype)


def _restricted(form: Form, operands: Operands, free: Sequence[int]) -> Callable[..., list[mx.array]]:
    """`form` as a function of the operands at positions `free` alone."""

    def restricted(*values: mx.array) -> list[mx.array]:
        given = dict(zip(free, values, strict=True))
        return list(form(*(given.get(i, x) for i, x in enumerate(operands))))

    return restricted


def _fold_into_batch(
    run: Form, operands: Operands, axes: Sequence[int | None], batched: Collection[int]
) -> Arrays:
    size = next(
        x.shape[axis] for x, axis in zip(operands, axes, strict=True) if x is not None and axis is not None
    )
    folded, batch = list(operands), 0
    for i in batched:
        x, axis = operands[i], axes[i]
        if x is not None:
            x = mx.broadcast_to(x, (size, *x.shape)) if axis is None else mx.moveaxis(x, axis, 0)
            folded[i], batch = x.flatten(0, 1), x.shape[1]
    return tuple(y.reshape(size, batch, *y.shape[1:]) for y in run(*folded))
