"""The one place that picks an op's kernel, portable form or tracer, and attaches its transforms."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any, cast

import mlx.core as mx

from mlxbridge.arrays import alias
from mlxbridge.msl import CannotLaunch, Target, choose_target, current_backend, outside_transforms
from mlxbridge.msl.replay import note, replayed
from mlxbridge.msl.replay import recording as recording

Arrays = tuple[mx.array, ...]
Operands = Sequence[mx.array | None]
Form = Callable[..., Arrays]

# Graph capture sets this. It is called as tracer(op, portable_form, operands) in place of the op.
tracer: ContextVar[Callable[["Op", Form, Operands], Arrays] | None] = ContextVar("tracer", default=None)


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
        replay: The launches depend on shapes, dtypes and static values alone, so a later call, or
            its gradient, may repeat them without running Python.
    """

    name: str
    portable: Form
    kernel: Form | None = None
    backward: Callable[..., Operands] | None = None
    batched: Collection[int] = ()
    float32: bool = False
    replay: bool = False

    def __call__(self, *operands: mx.array | None, **static: Hashable) -> Arrays:
        trace = tracer.get()
        if trace is not None:
            return trace(self, partial(self.portable, **static), operands)
        if self.kernel is None or current_backend() == "portable":
            note((self.name, "portable"))
            return self.portable(*operands, **static)
        present = tuple([i for i, x in enumerate(operands) if x is not None])
        run = _bind(self, choose_target(), len(operands), present, **static)
        return run(*operands) if len(present) == len(operands) else run(*[operands[i] for i in present])

    @cached_property
    def with_portable_gradient(self) -> "Op":
        """This op, for a call that needs a gradient which `backward` leaves out, such as a window's."""
        return replace(self, backward=None)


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

    def gradient(forward: Form, sizes: tuple[int, int]) -> Form:
        """The backward kernel is an op too, so that it has second derivatives and can be mapped."""
        inputs, outputs = sizes

        def by_kernel(*args: mx.array) -> Arrays:
            return backward(args[:inputs], args[inputs : inputs + outputs], args[inputs + outputs :])

        by_portable = _portable_gradient(forward, sizes)
        body = _kernel_or_portable(f"{op.name}.backward", target, by_kernel, by_portable)
        return _with_rules(body, by_portable, _differentiated, _jvp_by_transposition)

    def repeatable(form: Form) -> Form:
        return replayed(form) if op.replay else form

    @cache
    def repeatable_gradient(forward: Form, sizes: tuple[int, int]) -> Form:
        return repeatable((gradient if op.backward else _differentiated)(forward, sizes))

    body = _kernel_or_portable(op.name, target, kernel, portable)
    batched = [at for at, i in enumerate(present) if i in op.batched]
    with_rules = _with_rules(body, portable, repeatable_gradient, _jvp, batched)

    def run(*arrays: mx.array) -> Arrays:
        """The rules' own nodes would be a large part of a small call."""
        return tuple(map(alias, body(*arrays))) if outside_transforms() else with_rules(*arrays)

    return repeatable(run)


def _kernel_or_portable(name: str, target: Target, kernel: Form, portable: Form) -> Form:
    def run(*arrays: mx.array) -> Arrays:
        # MLX's kernels take no empty arrays.
        if all([x.size for x in arrays]):
            try:
                outputs = tuple(kernel(*arrays))
            except CannotLaunch:
                pass
            else:
                note((name, target))
                return outputs
        note((name, "portable"))
        return tuple(portable(*arrays))

    return run


def _with_rules(
    body: Form,
    portable: Form,
    gradient: Callable[[Form, tuple[int, int]], Form],
    jvp: Callable[[Form, Arrays, Arrays], Arrays],
    batched: Collection[int] = (),
) -> Form:
    """`body`, with a rule for every transform. `portable` computes the same in ops that MLX can transform.

    `gradient(portable, (inputs, outputs))` is a function of that many inputs, cotangents and outputs.
    """
    run: Any = mx.custom_function(body)

    @run.vjp
    def _(primals: Any, cotangents: Arrays, outputs: Arrays) -> Arrays:
        arrays = _as_tuple(primals)
        return gradient(portable, (len(arrays), len(outputs)))(*arrays, *cotangents, *outputs)

    @run.jvp
    def _(primals: Any, tangents: Any) -> Arrays:
        arrays = _as_tuple(primals)
        moving = {i: tangent for i, tangent in enumerate(_as_tuple(tangents)) if tangent is not None}
        form = _restricted(portable, arrays, list(moving))
        return jvp(form, tuple(arrays[i] for i in moving), tuple(moving.values()))

    @run.vmap
    def _(inputs: Any, in_axes: Any) -> tuple[Arrays, tuple[int, ...]]:
        arrays, axes = _as_tuple(inputs), _as_tuple(in_axes)
        mapped = {i: axis for i, axis in enumerate(axes) if axis is not None}
        if all(i in batched for i in mapped):
            # Not `run` itself: the cycle would keep what `body` holds until the next garbage collection.
            again = _with_rules(body, portable, gradient, jvp, batched)
            outputs = _fold_into_batch(again, arrays, mapped, batched)
        else:
            form = mx.vmap(_restricted(portable, arrays, list(mapped)), in_axes=tuple(mapped.values()))
            outputs = tuple(form(*(arrays[i] for i in mapped)))
        return outputs, (0,) * len(outputs)

    return cast(Form, run)


def _portable_gradient(portable: Form, sizes: tuple[int, int]) -> Form:
    inputs, outputs = sizes
    return lambda *args: _vjp(portable, args[:inputs], args[inputs : inputs + outputs])


def _differentiated(portable: Form, sizes: tuple[int, int]) -> Form:
    """The portable form's gradients. Each has rules of its own, so that only those in use are evaluated."""
    gradients = _portable_gradient(portable, sizes)

    def with_rules(i: int, value: mx.array, args: Arrays) -> mx.array:
        def form(*args: mx.array) -> Arrays:
            return (gradients(*args)[i],)

        return _with_rules(lambda *_: (value,), form, _differentiated, _jvp_by_transposition)(*args)[0]

    def run(*args: mx.array) -> Arrays:
        needed = args[: sum(sizes)]
        return tuple(with_rules(i, value, needed) for i, value in enumerate(gradients(*needed)))

    return run


def _vjp(form: Form, primals: Arrays, cotangents: Arrays) -> Arrays:
    """Each output gets a node of its own: MLX drops the cotangent of one that is repeated or constant."""
    _, grads = mx.vjp(
        lambda *args: [y[None] for y in form(*args)], list(primals), [dy[None] for dy in cotangents]
    )
    return tuple(grads)


def _jvp(form: Form, primals: Arrays, tangents: Arrays) -> Arrays:
    return tuple(mx.jvp(form, list(primals), list(tangents))[1])


def _jvp_by_transposition(form: Form, primals: Arrays, tangents: Arrays) -> Arrays:
    """For gradients, which hold scatters that MLX cannot push a tangent through.

    The vjp is linear in its cotangents, so its own vjp in them is the jvp, at any point.
    """
    anywhere = tuple(map(mx.zeros_like, form(*primals)))
    return _vjp(lambda *cotangents: _vjp(form, primals, cotangents), anywhere, tangents)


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
